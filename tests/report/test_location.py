"""An event names the user's own line, with the library's beside it."""

import os
import sys
import threading

import pytest
import torch
from support import run, run_on_device, sample

from dispatchguard.report.location import users_line

LIBRARY = "/venv/lib/python3.11/site-packages/lib/layers.py"
CALLER = "def call(function, *args):\n    return function(*args)"


def defined_in(path, source=CALLER, name="call", home=None, module="somewhere"):
    namespace = {"__name__": module, "__file__": home or path, "torch": torch}
    exec(compile(source, path, "exec"), namespace)
    return namespace[name]


def seen_from(*callers):
    """The lines found on a thread whose stack has only these frames, outermost first."""
    found = []
    last = defined_in("<frozen test>", "def call(found, find): found.append(find())")
    first, *rest = [defined_in(caller) if isinstance(caller, str) else caller for caller in callers]
    thread = threading.Thread(target=first, args=(*rest, last, found, users_line))
    thread.start()
    thread.join()
    return found[0]


def installed(path):
    return f"/venv/lib/python3.11/site-packages/{path}"


SCRIPT = os.path.join(os.path.dirname(sys.executable), "tool")


@pytest.mark.parametrize(
    ("stack", "own", "library"),
    [
        (["/app/main.py", "/app/model.py"], "/app/model.py", ""),
        (["/app/main.py", installed("lib/api.py"), LIBRARY], "/app/main.py", "lib/layers.py:2"),
        (["/app/main.py", installed("trainer/loop.py"), "/app/step.py", LIBRARY], "/app/step.py", "lib/layers.py:2"),
        (["/app/main.py", "/usr/lib/python3/dist-packages/six.py"], "/app/main.py", "six.py:2"),
        (["/app/main.py", "/c/modules/transformers_modules/org/model.py"], "/app/main.py", "org/model.py:2"),
        (["/app/main.py", torch.nn.functional.__file__], "/app/main.py", ""),
        (["/app/my-site-packages-notes/main.py", LIBRARY], "/app/my-site-packages-notes/main.py", "lib/layers.py:2"),
        (
            [SCRIPT, installed("app/cli.py"), installed("app/fit.py"), LIBRARY],
            installed("app/fit.py"),
            "lib/layers.py:2",
        ),
        ([SCRIPT, installed("click/core.py"), installed("app/fit.py")], installed("app/fit.py"), ""),
        (
            [installed("_pytest/python.py"), installed("app/test.py"), LIBRARY],
            installed("app/test.py"),
            "lib/layers.py:2",
        ),
        ([SCRIPT], SCRIPT, ""),
    ],
)
def test_whose_line_it_is(stack, own, library):
    assert seen_from(*stack) == ((own, 2), library)


def test_a_package_installed_with_target_is_a_library(tmp_path):
    (tmp_path / "lib-1.0.dist-info").mkdir()
    (tmp_path / "lib-1.0.dist-info" / "RECORD").write_text("lib/layers.py,sha256=x,1\r\nlib-1.0.dist-info/RECORD,,\r\n")
    main, beside, layers = (str(tmp_path / name) for name in ("main.py", "mine/model.py", "lib/layers.py"))
    assert seen_from(main, layers) == ((main, 2), "lib/layers.py:2")
    assert seen_from(main, beside) == ((beside, 2), "")


def test_a_notebooks_line_is_given_by_cell_and_text(device):
    pytest.importorskip("IPython")
    child = run_on_device("""
        from IPython import InteractiveShell
        from traitlets.config import Config
        shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        shell.run_cell("import torch, dispatchguard; guard = dispatchguard.enable()", store_history=True)
        shell.run_cell("x = torch.ones(2, device='mps')\\ny = x.double()", store_history=True)
        print({event.location for event in shell.user_ns["guard"].report.events})
    """)
    assert child.stdout == "{'In[2]:2 `y = x.double()`'}\n", child.stderr


@pytest.mark.parametrize("name", ["<timed exec>", "<timed eval>", "<magic-timeit>"])
def test_timed_code_counts_for_its_cell(name):
    assert seen_from("/app/cell.py", defined_in(name, home="/app/cell.py")) == (("/app/cell.py", 2), "")


def test_generated_code_belongs_to_its_module():
    assert seen_from("/app/main.py", defined_in("<string>", home=LIBRARY)) == (("/app/main.py", 2), "")
    assert seen_from("/app/main.py", defined_in("<string>", home="/app/cell.py")) == (("<string>", 2), "")
    inductors = defined_in("/cache/ab/cab.py", module="torch._inductor.runtime.compile_tasks.cab")
    assert seen_from("/app/main.py", inductors, LIBRARY) == (("/app/main.py", 2), "lib/layers.py:2")


def test_a_librarys_backward_counts_for_the_line_that_began_it(protect, device):
    source = """class Op(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: torch.special.log_ndtr(grad))"""
    loss = defined_in(LIBRARY, source, "Op").apply(sample(3, device=device).requires_grad_()).sum()
    with protect() as guard:
        loss.backward()
        line = sys._getframe().f_lineno - 1
    assert [(e.location, e.library) for e in guard.report.events] == [(f"test_location.py:{line}", "lib/layers.py:3")]


FIT = """\
import gpytorch, torch

class Process(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = gpytorch.means.ConstantMean(), gpytorch.kernels.MaternKernel()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

def score(points):
    x = torch.linspace(0, 1, points, dtype=torch.float64, device="mps")
    model = Process(x, torch.sin(6 * x)).to("mps", torch.float64)
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), model(x), model.train_targets

for _ in range({repeats}):
    likelihood, prior, targets = score({first})
    likelihood(prior, targets).item()
likelihood, prior, targets = score({second})
likelihood(prior, targets).item()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second", "line"), [(790, 10, 18), (10, 3000, 20)])
def test_the_line_that_cost_the_most_in_a_gpytorch_program_is_first(tmp_path, first, second, line):
    """The two lines make the same library call. One has far more work, though the other may run more often."""
    pytest.importorskip("gpytorch")
    (tmp_path / "fit.py").write_text(FIT.format(repeats=10, first=first, second=second))
    child = run(sys.executable, "-m", "dispatchguard", "run", "--simulate", tmp_path / "fit.py")
    assert child.returncode == 0, child.stderr
    headline, _, _, first_row, *rest = child.stderr[child.stderr.rindex("dispatchguard: ") :].splitlines()
    assert headline.endswith(f"the costliest line is fit.py:{line}")
    assert first_row.startswith(f"fit.py:{line} ")
    rows = [row for row in rest if "aten." in row and "|" in row]
    assert all(row.startswith("fit.py:") for row in rows)
    assert rows[0].split("|")[-1].strip().startswith(("gpytorch/", "linear_operator/"))
    assert any('float64="float32"' in row for row in rest)
