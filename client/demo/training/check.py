"""Checks that transformers computes what was trained, and prints samples and the MTP layer's acceptance."""

import argparse
import json
from pathlib import Path

import torch
from network import Config, Network
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

OPENINGS = ["It was a fine morning, and", "Elizabeth looked at her sister", "The letter which"]
QUESTIONS = ['What does "river" mean?', "Tell me a story.", "How do you do?"]
TOLERANCE = 1e-3
UNSEEN_TEXT = (
    "The next morning she walked into the village with her brother, and they talked of nothing but the letter. "
    '"I am very sorry," said he, "that you should have had so much trouble on my account; but I could not '
    'think of leaving the country without seeing your father."'
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the model")
    parser.add_argument("reference", type=Path, help="the file to write for the tests: a text's log-probabilities")
    options = parser.parse_args()
    folder = options.folder
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    network = Network(Config()).eval()
    saved = load_file(folder / "model.safetensors")
    for name, tensor in network.published_tensors().items():
        tensor.copy_(saved[name])

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [tokenizer(opening).input_ids for opening in OPENINGS]
    prompts += [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]
    accepted: list[bool] = []
    difference = 0.0
    for prompt in prompts:
        print(tokenizer.decode(model.generate(torch.tensor([prompt]), max_new_tokens=80)[0]), end="\n\n")
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=80, do_sample=False)
        logits, drafts = network(tokens)
        difference = max(difference, (logits - model(tokens[:, :-1]).logits).abs().max().item())
        accepted += (drafts[0, :-1].argmax(-1) == tokens[0, 2:])[len(prompt) - 1 :].tolist()
    print(f"greedy drafts accepted: {sum(accepted)} of {len(accepted)}")
    print(f"largest difference from transformers' logits: {difference:.1e}")
    if not difference < TOLERANCE:
        raise SystemExit(f"the difference is over {TOLERANCE}")

    ids = tokenizer(UNSEEN_TEXT).input_ids
    rows = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    logprobs = [round(row[token].item(), 3) for row, token in zip(rows, ids[1:], strict=True)]
    options.reference.write_text(json.dumps({"text": UNSEEN_TEXT, "tokens": ids, "logprobs": logprobs}) + "\n")


if __name__ == "__main__":
    main()
