import pytest
import torch
from torch import nn

from common.models.pretrained import ConvolvingLinear


@pytest.mark.parametrize("shape", [(3, 40, 24), (1, 32, 24), (2, 5, 24), (7, 24)])
@pytest.mark.parametrize("bias", [True, False])
def test_it_has_the_values_and_gradients_of_a_linear_layer(shape, bias):
    torch.manual_seed(0)
    ours, plain = ConvolvingLinear(24, 10, bias), nn.Linear(24, 10, bias)
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(*shape[:-1], 48)[..., ::2].requires_grad_()
    found = []
    for layer in (ours, plain):
        y = layer(x)
        found.append([y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
