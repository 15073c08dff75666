"""Fine-tune distilgpt2 for a few steps, with and without Lanewise.

Needs `pip install transformers`, and downloads the model (350 MB) from huggingface.co.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lanewise_kernels.torch as lw

MODEL = "distilbert/distilgpt2"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(steps: int = 4, length: int = 128, fuse: bool = False) -> list[float]:
    """The loss at each step, on a page of Python's help."""
    torch.manual_seed(0)
    text = " ".join(topics["assignment"].split())
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids
    tokens = tokens.to(DEVICE)

    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(MODEL)
    model.to(DEVICE).train()
    if fuse:
        print(lw.fuse(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print("stock   ", *(f"{loss:.5f}" for loss in train()))
    lw.enable()
    print("enable()", *(f"{loss:.5f}" for loss in train()))
    print("fuse()  ", *(f"{loss:.5f}" for loss in train(fuse=True)))
    print(lw.report())
