"""The logit lens: a model's true final norm and head, in a closed form that attribution can factor."""

import copy
from dataclasses import dataclass

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention


@dataclass(frozen=True)
class Norm:
    """`gain * centre(x) / rms(centre(x)) + bias`, which covers RMSNorm and LayerNorm in all their variants."""

    gain: Tensor
    bias: Tensor
    centred: bool
    eps: float

    @classmethod
    @torch.no_grad()
    def measure(cls, module: nn.Module, width: int, device: torch.device) -> "Norm":
        """Read the form off the module's outputs, so that no adapter has to declare (or can forget) a `1 + w` gain."""
        # accelerate's hook would send the inputs back to the module's own device.
        probed = remove_hook_from_module(copy.deepcopy(module), recurse=True).to("cpu", torch.float32)
        signs = torch.ones(width)
        signs[::2] = -1
        signs -= signs.mean()
        signs /= signs.square().mean().sqrt()
        large, small = 1e3, 1e-4
        inputs = torch.stack([0 * signs, large * signs, small * signs, torch.ones(width)])
        bias, at_large, at_small, at_constant = probed(inputs).double()
        gain = (at_large - bias) / signs
        shrinkage = float((at_small - bias).norm() / (at_large - bias).norm())
        eps = small**2 * (1 / max(shrinkage, 1e-12) ** 2 - 1)
        centred = bool((at_constant - bias).norm() < 0.5 * gain.norm())
        return cls(gain.float().to(device), bias.float().to(device), centred, max(eps, 0.0))

    def centre(self, vectors: Tensor) -> Tensor:
        return vectors - vectors.mean(dim=-1, keepdim=True) if self.centred else vectors

    def inverse_rms(self, vectors: Tensor) -> Tensor:
        return (self.centre(vectors).square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()


@dataclass(frozen=True)
class Lens:
    norm: Norm
    head: Tensor
    """[classes, width]"""
    offset: Tensor
    """[classes]: what the norm's bias and the head's add to every position."""
    scale: float
    cap: float | None

    @classmethod
    def build(cls, norm: nn.Module, head: nn.Linear, scale: float, cap: float | None) -> "Lens":
        weight = head.weight.detach().float()
        form = Norm.measure(norm, weight.shape[1], weight.device)
        offset = weight @ form.bias + (0 if head.bias is None else head.bias.detach().float())
        return cls(form, weight, offset, scale, cap)

    def project(self, vectors: Tensor) -> Tensor:
        """The linear part: all but the division by the vector's length, and what follows it."""
        return (self.norm.centre(vectors) * self.norm.gain) @ self.head.T

    def finish(self, projected: Tensor, inverse_rms: Tensor, out: Tensor | None = None) -> Tensor:
        logits = torch.addcmul(self.offset, projected, inverse_rms, out=out)
        if self.scale != 1:
            logits *= self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def logits(self, residual: Tensor) -> Tensor:
        return self.finish(self.project(residual), self.norm.inverse_rms(residual))

    def gradient(self, residual: Tensor, targets: Tensor) -> Tensor:
        """Of each position's log-probability of its target."""
        with torch.enable_grad():
            residual = residual.detach().requires_grad_()
            if self.cap is not None or residual.device.type != "cpu":
                gain = -cross_entropy(self.logits(residual), targets, reduction="sum")
            else:
                normed = self.norm.centre(residual) * self.norm.gain * self.norm.inverse_rms(residual)
                gain = self.scale * (normed * (self.head[targets] - self._expected_row(normed.detach()))).sum()
            return torch.autograd.grad(gain, residual)[0]

    def _expected_row(self, normed: Tensor) -> Tensor:
        """`softmax(logits) @ head` is attention over the head's rows, whose fused kernel never stores the logits."""
        head, offset = self.head[None, None], self.scale * self.offset[None, None, None]
        return scaled_dot_product_attention(normed[None, None], head, head, attn_mask=offset, scale=self.scale)[0, 0]
