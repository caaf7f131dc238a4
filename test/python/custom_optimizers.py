"""Element-wise optimizers that are written as users write them."""

import math

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for parameter in filter(lambda x: x.grad is not None, group["params"]):
                state = self.state[parameter]
                if not state:
                    state["exp_avg"] = torch.zeros_like(parameter)
                parameter.data.mul_(1 - group["lr"] * group["weight_decay"])
                direction = state["exp_avg"].clone().mul_(beta1).add(parameter.grad, alpha=1 - beta1).sign_()
                parameter.add_(direction, alpha=-group["lr"])
                state["exp_avg"].mul_(beta2).add_(parameter.grad, alpha=1 - beta2)


class GroupCounterAdam(torch.optim.Optimizer):
    """Counts its steps in the group, has a distinct first step, and decays only matrices."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in filter(lambda x: x.grad is not None, group["params"]):
                state, gradient = self.state[parameter], parameter.grad.data
                if parameter.dim() > 1:
                    gradient = gradient + 0.1 * parameter.data
                if "square" in state:
                    state["square"] = 0.9 * state["square"] + 0.1 * gradient**2
                else:
                    state["square"] = gradient * gradient
                direction = (gradient / (state["square"].sqrt() + 1e-3)).clamp(-1.5, 1.5)
                parameter.data = parameter.data - group["lr"] / math.sqrt(group["step"]) * direction
