"""`dispatchguard diagnose` on unedited programs of diffusers, and on a backend with a real fault."""

import importlib.util
import sys

import pytest
from support import run, run_command

pytestmark = pytest.mark.slow

SAVE_PIPELINE = """
import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

torch.manual_seed(0)
sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D")}
unet = UNet2DConditionModel(8, cross_attention_dim=8, attention_head_dim=2, **blocks, **sizes)
vae = AutoencoderKL(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **sizes)
with torch.no_grad():  # activations that float32 holds and float16 does not
    vae.decoder.up_blocks[0].upsamplers[0].conv.weight *= 2000
StableDiffusionPipeline(vae, None, None, unet, DDIMScheduler(), None, None, None, False).save_pretrained("model")
"""
DRAW = """
import sys, numpy, torch
from diffusers import DiffusionPipeline

dtype = getattr(torch, sys.argv[1])
pipeline = DiffusionPipeline.from_pretrained("model", torch_dtype=dtype, text_encoder=None, tokenizer=None).to("mps")
prompt = torch.randn(1, 5, 8, generator=torch.manual_seed(0)).to("mps", dtype)
image = pipeline(prompt_embeds=prompt, guidance_scale=1, num_inference_steps=3, output_type="np").images[0]
print(numpy.isnan(image).any())
"""
HOOKS = """for path, module in pipeline.vae.named_modules():
    module.register_forward_hook(lambda _, args, out, path=path: None if out.isfinite().all() else print(path))
prompt ="""


def needs(name):
    return pytest.mark.skipif(importlib.util.find_spec(name) is None, reason=f"needs {name}")


@needs("diffusers")
def test_a_float16_vae_that_overflows(tmp_path):
    (tmp_path / "draw.py").write_text(DRAW)
    assert run(sys.executable, "-c", SAVE_PIPELINE, cwd=tmp_path).returncode == 0
    narrow, wide = (
        run_command("diagnose", "--simulate", "draw.py", each, cwd=tmp_path) for each in ("float16", "float32")
    )
    assert (narrow.stdout, wide.stdout) == ("True\n", "False\n")
    assert "The dtype overflows." in narrow.stderr and "line:    draw.py:8 " in narrow.stderr
    first = run(sys.executable, "-c", DRAW.replace("mps", "cpu").replace("prompt =", HOOKS), "float16", cwd=tmp_path)
    assert f"module:  {first.stdout.split()[0]} (Conv2d) of AutoencoderKL" in narrow.stderr
    assert "Nothing was found." in wide.stderr


ASINH = """
import torch, torchvulkan
for value in (1.0, 2.0, 3.0, 300.0):
    result = torch.full((8,), value).half().to("vulkan").asinh()
print(result.cpu()[0].item())
"""


@needs("torchvulkan")
def test_the_float16_asinh_of_torchvulkan(tmp_path):
    (tmp_path / "app.py").write_text(ASINH)
    alone = {"cwd": tmp_path, "STANDIN_MPS": ""}  # the backend takes the dispatch key that the simulator has
    if run(sys.executable, "app.py", **alone).stdout != "inf\n":
        pytest.skip("needs a Vulkan driver, and a release that has the fault")
    child = run_command("diagnose", "--device", "vulkan", "--import", "torchvulkan", "app.py", **alone)
    assert float(child.stdout) == pytest.approx(6.4, abs=0.005)
    assert "The device is wrong." in child.stderr and "aten.asinh" in child.stderr and "number 4 " in child.stderr
    assert "Tensor-likes are not close" in run(sys.executable, "dispatchguard-asinh/reproduce.py", **alone).stderr
