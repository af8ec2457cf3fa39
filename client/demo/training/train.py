"""Trains the demo model and its tokenizer on the output of corpus.py, and writes them as a Hugging Face folder."""

import argparse
import dataclasses
import json
import random
import time
from pathlib import Path

import torch
from corpus import BEGIN, CHAT_TEMPLATE, END, SPECIAL_TOKENS, read_documents
from network import Config, Network
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

LEARNING_RATE = 3e-3
WARM_UP_STEPS = 100
DRAFT_LOSS_WEIGHT = 0.3
SHORT_WINDOWS_UNTIL = 0.9  # of the run; they are cheaper, and the rest teaches the far positions
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def train_tokenizer(documents: list[str], size: int) -> Tokenizer:
    """Byte-level BPE with GPT-2's pre-tokenizer, which GGUF has a name for."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    for token in SPECIAL_TOKENS:
        documents = [piece for document in documents for piece in document.split(token)]
    tokenizer.train_from_iterator(documents, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BEGIN} $A", special_tokens=[(BEGIN, SPECIAL_TOKENS.index(BEGIN))]
    )
    return tokenizer


class Text:
    """Documents as one stream of tokens, from which windows are drawn."""

    def __init__(self, documents: list[str], tokenizer: Tokenizer, device: str) -> None:
        encodings = tokenizer.encode_batch(documents)
        self.tokens = torch.tensor([token for encoding in encodings for token in encoding.ids], device=device)
        self.starts = (self.tokens == SPECIAL_TOKENS.index(BEGIN)).nonzero()[:, 0].contiguous()

    def windows(self, count: int, length: int) -> Tensor:
        """[count, length] tokens. Each window opens a document, as a prompt does."""
        device = self.tokens.device
        places = torch.randint(len(self.tokens), (count, 1), device=device)
        starts = self.starts[torch.searchsorted(self.starts, places, right=True) - 1]
        return self.tokens[(starts + torch.arange(length, device=device)) % len(self.tokens)]


def losses(network: Network, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The main model's loss and the MTP layer's."""
    with sdpa_kernel(ATTENTION_KERNELS), torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        logits, drafts = network(tokens[:, :-1])
    return (
        functional.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:-1].flatten()),
        functional.cross_entropy(drafts.float().flatten(0, 1), tokens[:, 2:].flatten()),
    )


def train(network: Network, text: Text, held_out: Text, options: argparse.Namespace) -> None:
    """The rate falls to zero at the last step or the last second, whichever comes first."""
    matrices = [weight for weight in network.parameters() if weight.dim() == 2]
    vectors = [weight for weight in network.parameters() if weight.dim() == 1]
    groups = [{"params": matrices, "weight_decay": 0.15}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), fused=True)
    length = network.config.max_position_embeddings + 2
    trial = held_out.windows(2 * options.batch, length)
    start = time.monotonic()
    step, progress = 0, 0.0
    while progress < 1:
        step += 1
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(step / WARM_UP_STEPS, 1, (1 - progress) / 0.7)
        cuts = 1 if progress > SHORT_WINDOWS_UNTIL else 4
        loss, draft_loss = losses(network, text.windows(cuts * options.batch, length // cuts))
        (loss + DRAFT_LOSS_WEIGHT * draft_loss).backward()
        torch.nn.utils.clip_grad_norm_(matrices + vectors, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.monotonic() - start
        progress = max(step / options.steps, seconds / options.seconds)
        if step % 200 == 0 or progress >= 1:
            with torch.no_grad():
                held_out_loss = losses(network.eval(), trial)[0]
            network.train()
            figures = f"loss {loss.item():.3f}, MTP {draft_loss.item():.3f}, held out {held_out_loss.item():.3f}"
            print(f"step {step}, {seconds:.0f} s: {figures}", flush=True)


def save(network: Network, tokenizer: Tokenizer, folder: Path) -> None:
    """Weights are BF16 and the router's bias FP32, as in the published model."""
    tensors = {
        name: tensor.to("cpu", torch.float32 if name.endswith("_bias") else torch.bfloat16).contiguous()
        for name, tensor in network.published_tensors().items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    ends = {"bos_token_id": SPECIAL_TOKENS.index(BEGIN), "eos_token_id": SPECIAL_TOKENS.index(END)}
    files = {
        "config.json": {
            "architectures": ["DeepseekV3ForCausalLM"],
            "model_type": "deepseek_v3",
            **dataclasses.asdict(network.config),
            "num_key_value_heads": network.config.num_attention_heads,
            "num_nextn_predict_layers": 1,
            "n_shared_experts": 1,
            "moe_layer_freq": 1,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "norm_topk_prob": True,
            "hidden_act": "silu",
            "attention_bias": False,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            **ends,
        },
        "generation_config.json": {"do_sample": True, "temperature": 0.6, "top_p": 0.95, **ends},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": BEGIN,
            "eos_token": END,
            "model_max_length": network.config.max_position_embeddings,
            "clean_up_tokenization_spaces": False,
            "chat_template": CHAT_TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="the file that corpus.py wrote")
    parser.add_argument("folder", type=Path, help="where the model goes")
    parser.add_argument("--steps", type=int, default=100_000, help="most steps to take")
    parser.add_argument("--seconds", type=float, default=2700, help="most time to spend on them")
    parser.add_argument("--batch", type=int, default=1, help="windows of the full context in a step")
    parser.add_argument("--dropout", type=float, default=0.0, help="for a run of many passes over the text")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    random.seed(0)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    documents = read_documents(options.corpus)
    random.shuffle(documents)
    kept_back = len(documents) // 50
    config = Config()
    tokenizer = train_tokenizer(documents[kept_back:], config.vocab_size)
    text = Text(documents[kept_back:], tokenizer, device)
    network = Network(config, options.dropout).to(device)
    weights = sum(weight.numel() for weight in network.parameters())
    print(f"{weights:,} weights, {len(text.tokens):,} tokens, on {device}", flush=True)
    train(network, text, Text(documents[:kept_back], tokenizer, device), options)
    save(network, tokenizer, options.folder)


if __name__ == "__main__":
    main()
