"""Train a PyTorch Geometric model for a few steps, with and without Lanewise.

Needs `pip install torch_geometric`. The graph is random: communities whose features overlap.
"""

import torch
import torch.nn.functional as F
from torch_geometric.nn import GCN

import lanewise_kernels.torch as lw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(
    steps: int = 5, nodes: int = 20_000, communities: int = 8, fuse: bool = False
) -> list[float]:
    """The loss at each step."""
    torch.manual_seed(0)
    labels = torch.arange(nodes) % communities
    features = torch.randn(nodes, 32) + 0.3 * torch.randn(communities, 32)[labels]
    senders = torch.randint(nodes, (10 * nodes,))
    receivers = torch.randint_like(senders, nodes // communities) * communities + labels[senders]
    edges = torch.stack([senders, receivers])
    labels, features, edges = (tensor.to(DEVICE) for tensor in (labels, features, edges))

    model = GCN(32, 64, num_layers=2, out_channels=communities).to(DEVICE)
    if fuse:
        print(lw.fuse(model))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(features, edges), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print("stock   ", *(f"{loss:.5f}" for loss in train()))
    lw.enable()
    print("Lanewise", *(f"{loss:.5f}" for loss in train(fuse=True)))
    print(lw.report())
