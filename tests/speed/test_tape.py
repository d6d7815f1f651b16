import pytest
import torch

from lit_ppo.speed.tape import Tape


def test_it_repeats_the_calls_on_new_inputs_and_sees_weights_change():
    weight = torch.tensor([1.0, 2.0])

    def function(inputs):
        low, high = (inputs[0] * weight).view(len(weight)).unbind()
        return {"sum": torch.zeros(()).add_(low).add_(high), "parts": (torch.stack([high, low]), inputs[1], None)}

    tape = Tape(function, [torch.ones(2), torch.zeros(())])
    weight *= 10
    for _ in range(2):
        result = tape.play([torch.tensor([3.0, 4.0]), torch.tensor(7.0)])
        assert result["sum"] == 110 and result["parts"][0].tolist() == [80, 30] and result["parts"][1:] == [7, None]
    assert tape.is_faithful


@pytest.mark.parametrize(
    "function",
    [
        lambda x: -x if x.sum() > 0 else x,
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: torch.ones(len(x[x > 0])),
        lambda x: torch.ones(len(x.nonzero())),
        lambda x: x.__setitem__(0, 1.0) or x,
    ],
)
def test_it_knows_when_it_cannot_stand_in(function):
    assert not Tape(lambda inputs: [function(*inputs)], [torch.ones(2)]).is_faithful
