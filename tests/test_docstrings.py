"""Every public name has a docstring, and every example in one runs."""

import doctest
import inspect
import re

import pytest
import torch

import dispatchguard
from dispatchguard import pytest_plugin, simulator

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in [
        (dispatchguard, dispatchguard.__all__),
        (simulator, simulator.__all__),
        (pytest_plugin, ["dispatch_guard", "mps_device"]),
    ]
    for name in names
}
MEMBERS = {
    f"{path}.{name}": getattr(owner, name)
    for path, owner in PUBLIC.items()
    if inspect.isclass(owner)
    for name, member in vars(owner).items()
    if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property))
}
DOCS = {path: each.__doc__ or "" for path, each in ({"dispatchguard": dispatchguard} | PUBLIC | MEMBERS).items()}


def test_each_public_name_has_a_docstring_in_a_users_words():
    assert "dispatchguard.Report.events" in DOCS
    assert [path for path, text in DOCS.items() if not text] == []
    assert [path for path in PUBLIC if "Example::" not in DOCS[path]] == []
    inner_words = re.compile(r"\b(signature|hook|trusted op|job)s?\b(?!\()")
    assert [path for path, text in DOCS.items() if inner_words.search(text)] == []


def test_an_args_section_names_each_parameter():
    for path, each in (PUBLIC | MEMBERS).items():
        if section := re.search(r"^Args:\n((?: .*\n?)+)", inspect.cleandoc(DOCS[path]), re.MULTILINE):
            parameters = [name for name in inspect.signature(each).parameters if name != "self"]
            assert re.findall(r"^    (\w+):", section[1], re.MULTILINE) == parameters, path


@pytest.mark.parametrize("path", [path for path, text in DOCS.items() if ">>>" in text])
def test_example(path, device, request, no_live_tensors, monkeypatch, tmp_path):
    if "simulator.install()" in DOCS[path] and not simulator.is_installed():
        pytest.skip("the simulator cannot be installed beside another mps device")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DISPATCHGUARD_SIMULATE", "")  # so that what `export` sets is undone
    names = {"torch": torch, "dispatchguard": dispatchguard, "simulator": simulator}
    example = doctest.DocTestParser().get_doctest(DOCS[path], names, path, None, None)
    runner, output = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    try:
        failed, attempted = runner.run(example, out=output.append, clear_globs=False)
    finally:
        dispatchguard.disable()
    assert attempted and not failed, "".join(output)
    for name, test in example.globs.items():  # the example of a fixture is a test
        if name.startswith("test_"):
            test(*map(request.getfixturevalue, inspect.signature(test).parameters))
