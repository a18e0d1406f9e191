"""Unedited third-party code gives the CPU's answers under the guard."""

import pytest
import torch
import torch.nn.functional as F
from support import counts, sample

pytestmark = pytest.mark.slow


def agrees(protect, device, compute, **tolerances):
    expected = compute("cpu")
    with protect() as guard:
        actual = compute(device)
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)
    return guard


def test_a_gpytorch_fit_in_float64(protect, device):
    gpytorch = pytest.importorskip("gpytorch")

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def fit(device):
        x = torch.linspace(0, 1, 40, dtype=torch.float64, device=device)
        model = Process(x, torch.sin(6 * x)).to(device, torch.float64)
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        for _ in range(10):
            optimizer.zero_grad()
            (-likelihood(model(x), model.train_targets)).backward()
            optimizer.step()
        prediction = model.eval()(x[:5] + 0.01)
        return prediction.mean, prediction.variance

    guard = agrees(protect, device, fit, rtol=1e-10, atol=1e-12)
    assert 'float64="float32"' in guard.report.notes[1]


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_fit_with_a_checkpoint(protect, device, tmp_path, monkeypatch):
    lightning = pytest.importorskip("lightning")
    monkeypatch.setattr("platform.processor", lambda: "arm")  # Lightning's own test for a Mac

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            loss = F.mse_loss(self.layer(batch[0].float()), batch[1].float())
            self.log("loss", loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.05)

    def fit(device):
        torch.manual_seed(0)
        # float64 batches, as from NumPy, are what stops such a fit on a Mac.
        rows = torch.utils.data.TensorDataset(sample(16, 4).double(), sample(16, 1, seed=1).double())
        checkpoint = None
        for epochs in (1, 2):
            trainer = lightning.Trainer(
                accelerator=device, max_epochs=epochs, logger=False, default_root_dir=tmp_path / device
            )
            trainer.fit(Regression(), torch.utils.data.DataLoader(rows, batch_size=4), ckpt_path=checkpoint)
            checkpoint = trainer.checkpoint_callback.best_model_path
        return Regression.load_from_checkpoint(checkpoint, map_location=device).state_dict()

    assert agrees(protect, device, fit).report.events


def test_a_mixture_of_experts_step(protect, device):
    transformers = pytest.importorskip("transformers")
    import real_models

    def step(device):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(num_hidden_layers=2, vocab_size=5000, num_local_experts=16, **sizes)
        tokens = real_models.tokens(device, length=3)  # too few for every expert to get one
        model = transformers.MixtralForCausalLM(config).to(device)
        return real_models.training_step(model, input_ids=tokens, labels=tokens)

    assert counts(agrees(protect, device, step), "empty")


def test_float8_weights_are_dequantised(protect, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    saved = {"weight": sample(256, 256).to(torch.float8_e4m3fn), "scale": sample(2, 2).abs()}
    safetensors.save_file(saved, tmp_path / "model.safetensors")

    def load(device):
        tensors = safetensors.load_file(tmp_path / "model.safetensors", device=device)
        return fp8.Fp8Dequantize(None)._dequantize_one(tensors["weight"], tensors["scale"])

    assert agrees(protect, device, load, rtol=0, atol=0).report.events


def test_a_detection_head_with_no_boxes(protect, device):
    pytest.importorskip("scipy")
    transformers = pytest.importorskip("transformers")

    def step(device):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_detection_tokens": 5}
        config = transformers.YolosConfig(num_hidden_layers=1, image_size=[32, 32], num_labels=3, **sizes)
        model = transformers.YolosForObjectDetection(config).to(device)
        labels = {"class_labels": torch.zeros(0, dtype=torch.int64), "boxes": torch.zeros(0, 4)}
        loss = model(sample(1, 3, 32, 32, device=device), labels=[{k: v.to(device) for k, v in labels.items()}]).loss
        loss.backward()
        return loss, [parameter.grad for parameter in model.bbox_predictor.parameters()]

    assert counts(agrees(protect, device, step), "empty")
