import torch
from torch.nn import functional


class FFN(torch.nn.Module):
    def __init__(self, hidden, intermediate, activation="silu"):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(hidden, intermediate, bias=False) for _ in range(2))
        self.down_proj = torch.nn.Linear(intermediate, hidden, bias=False)
        self.act = functional.silu if activation == "silu" else lambda x: functional.gelu(x, approximate="tanh")

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))


def copy_weights(ours, theirs):
    theirs.double().load_state_dict({name: torch.tensor(values) for name, values in ours.state_dict().items()})
    return theirs
