"""`dispatchguard.compare`."""

import copy
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
from support import sample
from torch import nn

import dispatchguard
from dispatchguard import GuardError, compare

pytestmark = pytest.mark.usefixtures("device")


class Skewed(nn.Module):
    """Off by a factor on the device."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * (1 if x.is_cpu else self.factor)


class SkewedAroundChild(Skewed):
    def __init__(self):
        super().__init__(2)
        self.child = nn.Tanh()

    def forward(self, x):
        return self.child(super().forward(x))


class SkewedBackward(nn.Module):
    def forward(self, x):
        return x + (x - x.detach()) * (not x.is_cpu)


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def around(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.GELU(), *middle, nn.LayerNorm(8)), nn.Linear(8, 3))


@pytest.mark.parametrize("gradients", [False, True])
def test_a_healthy_model_agrees_and_is_left_as_it_was(gradients):
    model, x = around(nn.BatchNorm1d(8), nn.Dropout(0.5), nn.ReLU(inplace=True)), sample(6, 8)
    state, streams = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), torch.mps.get_rng_state())
    found = compare(model, (x,), gradients=gradients)
    assert found.first is None
    assert [row.path for row in found][-3:] == ["1", "2", ""]
    assert (found["0"].gradient is not None) == gradients
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close((torch.get_rng_state(), torch.mps.get_rng_state()), streams)
    assert model.training and model[1][2].p == 0.5
    assert all(each.grad is None for each in model.parameters())
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_model_on_the_device_stays_there(device):
    model = around(Skewed(2), nn.Tanh()).to(device)
    assert compare(model, sample(6, 8, device=device)).first == "1.1"
    assert {each.device.type for each in model.parameters()} == {device}


def test_a_wrong_kernel_is_found_in_the_innermost_module(breaks):
    breaks("gelu")
    found = compare(around(), (sample(6, 8),))
    assert (found.first, found["0"].is_beyond_rounding, found["1.0"].output) == ("1.0", False, 1.0)
    with dispatchguard.guard():
        assert compare(around(), (sample(6, 8),)).first is None


def test_a_parents_own_code_is_not_blamed_on_its_child():
    assert compare(around(SkewedAroundChild()), (sample(6, 8),)).first == "1.1"


def test_errors_that_add_up():
    model = nn.Sequential(*(Skewed(1 + 2e-5) for _ in range(60)))
    assert compare(model[:1], sample(6, 8)).first is None
    assert 5 < int(compare(model, sample(6, 8)).first) < 59


def test_a_wrong_gradient_is_found_on_request():
    model = around(SkewedBackward())
    assert compare(model, sample(6, 8)).first is None
    found = compare(model, sample(6, 8), gradients=True)
    assert (found.first, found.is_in_backward) == ("1.1", True)


@pytest.mark.parametrize("gradients", [False, True])
def test_random_numbers_are_no_difference_and_hide_none(gradients):
    assert compare(around(Noise()), sample(6, 8), gradients=gradients).first is None
    assert compare(around(Noise(), Skewed(-1)), sample(6, 8), gradients=gradients).first == "1.2"


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_encoder_that_zeroes_padding_on_the_cpu_alone():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding).mean(1)

    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with dispatchguard.guard():
        found = compare(Model().eval(), (sample(2, 5, 8),), {"padding": padding})
    assert found.first == "encoder"
    assert not found["encoder.layers.1"].is_beyond_rounding


def test_tied_weights_plain_tensors_and_inference_mode():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head, self.lstm = nn.Embedding(9, 4), nn.Linear(4, 9), nn.LSTM(4, 4)
            self.head.weight, self.scale = self.words.weight, self.words.weight.sum() * torch.ones(4)

        def forward(self, batch):
            assert self.head.weight is self.words.weight
            return {"scores": self.head(self.lstm(self.words(batch["words"]) * self.scale)[0])}

    model = Model()
    with dispatchguard.guard(), torch.inference_mode():
        assert compare(model, ({"words": torch.tensor([[1, 2], [3, 4]])},), gradients=True).first is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_gets_no_gradients_of_its_own():
    model = torch.jit.script(around())
    assert compare(model, sample(6, 8), gradients=True)[""].gradient < 1e-5
    assert all(each.grad is None for each in model.parameters())


def test_the_table_and_the_plot_keep_names_as_text():
    model = nn.Sequential()
    model.add_module("<b>&", Skewed(torch.nan))
    found = compare(model, sample(2))
    assert "first part in <b>& (Skewed)" in str(found)
    page = found._repr_html_()
    plot = ElementTree.fromstring(page[: page.index("</svg>") + 6])
    assert [title.text for title in plot.findall(".//{*}title")] == ["<b>&: inf", "(model): inf"]
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.sin, {}, "takes a torch.nn.Module"),
        (nn.LazyLinear(2), {}, "lazy"),
        (nn.Tanh(), {"gradients": True}, "no gradients"),
        (nn.Tanh(), {"device": "abacus"}, "abacus"),
    ],
)
def test_bad_input_gets_one_clear_error(model, options, message):
    with pytest.raises(GuardError, match=message):
        compare(model, sample(2), **options)


class Applies(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


FORMS = {
    "float": lambda x: x.sum().item(),
    "list": lambda x: {"scores": x.tolist()},
    "array": lambda x: x.cpu().numpy()[::-1],
    "object": lambda x: SimpleNamespace(inner=SimpleNamespace(x=x), name="x"),
    "distribution": lambda x: torch.distributions.Normal(x, 1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("factor", "first"), [(1, None), (2, "")])
def test_a_result_that_is_no_tensor(form, factor, first):
    assert compare(Applies(lambda _, x: FORMS[form](Skewed(factor)(x))), sample(2, 8)).first == first


def test_a_number_that_was_drawn_is_no_difference():
    assert compare(Applies(lambda _, x: torch.rand_like(x).tolist()), sample(2, 8)).first is None


def test_a_buffer_that_no_output_shows():
    def track(module, x):
        module.mean.add_(Skewed(2)(x).mean(0))
        return x

    tracker = Applies(track)
    tracker.register_buffer("mean", torch.zeros(8))
    assert compare(around(tracker), sample(2, 8)).first == "1.1"


def test_a_closure_runs_the_copy_and_not_the_original():
    model = around(norm := nn.BatchNorm1d(8), Skewed(2), nn.Tanh())
    forward = model.forward
    model.forward = lambda x: forward(x)
    model.append(Applies(lambda _, x: norm(x.repeat(1, 3)[:, :8])))
    assert compare(model, sample(4, 8)).first == "1.2"
    assert norm.num_batches_tracked == 0


def test_a_function_that_names_the_model_by_a_global():
    model = around(Skewed(2))
    model.forward = eval("lambda x: forward(x)", {"forward": model.forward})
    assert compare(model, sample(4, 8)).first == "1.1"


@pytest.mark.parametrize("kind", [str, torch.device])
@pytest.mark.parametrize("home", ["cpu", "mps"])
def test_a_model_that_keeps_its_device(home, kind):
    model = Applies(lambda self, x: self.linear(x.to(self.device)), linear=nn.Linear(8, 8), device=kind(home)).to(home)
    assert compare(model, sample(2, 8)).first is None
    assert model.device == kind(home)


def test_lengths_stay_on_the_cpu():
    x, lengths, pack = sample(3, 2, 8), torch.tensor([3, 2]), nn.utils.rnn.pack_padded_sequence
    assert compare(nn.GRU(8, 4), (pack(x, lengths),)).first is None
    model = Applies(lambda self, *args: self.rnn(pack(*args)), rnn=nn.GRU(8, 4))
    assert compare(model, (x.to("mps"), lengths)).first is None
