"""Published models against transformers. These need torch, transformers and the hub, and are skipped without them."""

import json

import pytest
from harness import ROOT

MIXED = (
    "def fib(n):\n\tif n <= 1:  # base case\n\t\treturn n\n\treturn fib(n - 1) + fib(n - 2)\n\n"
    "混合专家模型只激活一小部分参数。今天天气很好,我们去公园散步吧!\n"
    "I'll say it's 3.14159, or 1,000,000 — naïve café 🙂👩‍🔬🇳🇿   <b>done</b>\n"
)
TEXT = MIXED + " ".join((ROOT / "LICENSE").read_text().split()[:600])


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_ids_perplexity_and_text(start_daemon, name):
    torch, transformers, hub = (pytest.importorskip(module) for module in ("torch", "transformers", "huggingface_hub"))
    try:
        folder = hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    except OSError as error:
        pytest.skip(f"the hub did not give {name}: {error}")
    daemon = start_daemon(folder, "--ctx", 2048, "--hot-experts", "off")

    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    assert json.loads(daemon.kmoe("tokenize", input=TEXT, check=True).stdout) == ids

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0]
    expected = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).exp().item()
    got = json.loads(daemon.kmoe("perplexity", "--json", input=TEXT, check=True).stdout)["perplexity"]
    text = daemon.kmoe("generate", "The capital of France is", "--max-tokens", 32, check=True).stdout
    print(f"{name}: {len(ids)} tokens, perplexity {got:.4f} against {expected:.4f}; {text!r}")
    assert got == pytest.approx(expected, rel=0.01)
    assert "Paris" in text
