"""Programs as their authors would write them. Each takes a device and a folder, and returns its answers.

`whole_programs.py NAME mode|hooks|none FOLDER` compares one with the CPU, in a process that may abort.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import dispatchguard

WORDS = torch.randint(3, 96, (2, 12), generator=torch.Generator().manual_seed(0))


def llama(**options):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=96, **sizes, **options))


def threaded_loader(device, folder):
    import transformers

    llama().bfloat16().save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map=device)
    return model.state_dict(), model(WORDS.to(device)).logits


def checkpointing_with_dropout(device, folder):
    """Each device draws its own masks, so the answer is how far checkpointing moves the trained weights."""
    start = llama().state_dict()

    def trained(**checkpointing):
        model = llama(attention_dropout=0.5, use_cache=False)
        model.load_state_dict(start)
        model.to(device).train()
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        torch.manual_seed(1)
        for _ in range(3):
            model(WORDS.to(device), labels=WORDS.to(device)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return nn.utils.parameters_to_vector(model.parameters())

    plain = trained()
    return [(trained(use_reentrant=is_reentrant) - plain).abs().max() for is_reentrant in (False, True)]


def threaded_server(device, folder):
    model = nn.Sequential(nn.Embedding(96, 32), nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32)).to(device)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            words = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with torch.inference_mode():
                scores = model(torch.tensor(words, dtype=torch.int64, device=device)).sum(0).softmax(-1).tolist()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(scores).encode())

        def log_message(self, *_):
            pass

    def ask(number):
        connection = HTTPConnection(*server.server_address, timeout=120)
        connection.request("POST", "/", json.dumps([(number + at) % 96 for at in range(number % 9)]))
        return json.load(connection.getresponse())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(5) as clients:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            return torch.tensor(list(clients.map(ask, range(300))), device=device)
        finally:
            server.shutdown()


class Float8Linear(nn.Module):
    """As FP8 checkpoints are run: the weight stays float8, and is either decoded or given to `_scaled_mm`."""

    def __init__(self, linear, decodes):
        super().__init__()
        self.decodes = decodes
        self.register_buffer("scale", linear.weight.detach().abs().max() / 448)
        self.register_buffer("weight", (linear.weight.detach() / self.scale).to(torch.float8_e4m3fn))

    def forward(self, x):
        if self.decodes:
            return F.linear(x, self.weight.to(x.dtype) * self.scale)
        rows = x.flatten(0, -2).clamp(-448, 448).to(torch.float8_e4m3fn)
        product = torch._scaled_mm(rows, self.weight.t(), torch.ones_like(self.scale), self.scale, out_dtype=x.dtype)
        return product.unflatten(0, x.shape[:-1])


def float8_model(device, folder):
    from safetensors.torch import load_file, save_file

    model = llama().eval()
    for at, layer in enumerate(model.model.layers):
        for name in ("gate_proj", "up_proj", "down_proj"):
            # Only the first activations are rounded to float8, where a last bit cannot yet have tipped one.
            setattr(layer.mlp, name, Float8Linear(getattr(layer.mlp, name), decodes=at > 0 or name == "down_proj"))
    save_file(model.state_dict(), folder / "float8.safetensors")
    model.to(device).load_state_dict(load_file(folder / "float8.safetensors", device=device))
    words = WORDS.to(device)
    return model(words).logits, model.generate(words, max_new_tokens=4, do_sample=False)


def openai_whisper(device, folder):
    import whisper

    sizes = {f"n_{side}_{key}": size for side in ("audio", "text") for key, size in (("state", 32), ("head", 2))}
    lengths = {"n_audio_ctx": 1500, "n_text_ctx": 32, "n_audio_layer": 2, "n_text_layer": 2}
    model = whisper.Whisper(whisper.ModelDimensions(n_mels=80, n_vocab=51865, **sizes, **lengths))
    nn.init.normal_(model.decoder.positional_embedding)  # a new model leaves it uninitialised
    torch.save({"dims": vars(model.dims), "model_state_dict": model.state_dict()}, folder / "seeded.pt")
    model = whisper.load_model(str(folder / "seeded.pt"), device=device)
    mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(torch.randn(16000)), device=device)
    result = whisper.decode(model, mel, whisper.DecodingOptions(fp16=False, sample_len=8))
    return torch.tensor(result.tokens, device=device), result.audio_features, model.alignment_heads.indices()


def sparse_embedding(device, folder):
    table = nn.Embedding(96, 8, padding_idx=0, sparse=True).to(device)
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
    for words in *WORDS, torch.zeros(3, dtype=torch.int64), WORDS[0]:  # a batch of padding has an empty gradient
        optimizer.zero_grad()
        table(words.to(device)).square().sum().backward()
        optimizer.step()
    return table.weight, table.weight.grad.to_dense()


def graph_network(device, folder):
    from torch_geometric.nn import GCNConv, SAGEConv
    from torch_geometric.utils import to_torch_coo_tensor

    layers = nn.ModuleList([GCNConv(8, 16), SAGEConv(16, 3)]).to(device)
    features, labels = torch.randn(20, 8).to(device), torch.randint(3, (20,)).to(device)
    adjacency = to_torch_coo_tensor(torch.randint(20, (2, 60)).to(device), size=(20, 20))
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := F.cross_entropy(layers[1](layers[0](features, adjacency).relu(), adjacency), labels)).backward()
        optimizer.step()
    return loss, layers.state_dict()


def main(name, interceptor, folder):
    def answers(device):
        torch.manual_seed(0)
        (own_folder := Path(folder, device)).mkdir()
        tensors = tree_leaves(globals()[name](device, own_folder))
        assert {tensor.device.type for tensor in tensors} == {device}
        return [tensor.detach().cpu() for tensor in tensors]

    expected = answers("cpu")
    if standin := sys.modules.get("standin_mps"):
        standin.abort_on_overlap()
    context = nullcontext()
    if interceptor == "hooks":
        dispatchguard.enable()
    elif interceptor == "mode":
        context = dispatchguard.guard()
        threading.Thread.run = context(threading.Thread.run)  # it covers only the threads that enter it
    with context:
        actual = answers("mps")
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    print(f"{len(expected)} answers agree")


if __name__ == "__main__":
    main(*sys.argv[1:])
