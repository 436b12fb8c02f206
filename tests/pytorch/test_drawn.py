"""Draws a model, converts it, and then draws things to do to it. It must always match the plain model."""

import copy
import random

import oracle
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch_samples import assert_alike, randn

from recurra.torch import accelerate, freeze

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH = 24  # the narrowest at which weights are large enough for a frozen layer to check only a sample
CONVOLUTIONS = nn.Conv1d, nn.ConvTranspose1d


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(WIDTH, WIDTH, 9, padding=4), nn.BatchNorm1d(WIDTH)
        self.activation, self.adds_first = nn.ReLU(inplace=True), True

    def forward(self, x):
        self.features = self.conv(x)
        y = self.norm(self.features)
        if y.shape != x.shape:
            return y
        return self.activation(y + x) if self.adds_first else self.activation(y) + x


class Recurrence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.layer(x.transpose(1, 2))[0].transpose(1, 2)


BLOCKS = [
    Residual,
    Residual,
    lambda: nn.Conv1d(WIDTH, WIDTH, 9, padding=4, padding_mode="reflect"),
    lambda: nn.ConvTranspose1d(WIDTH, WIDTH, 8, 2, 3),
    lambda: Recurrence(nn.LSTM),
    lambda: Recurrence(nn.GRU),
    lambda: nn.LeakyReLU(0.2),
]


def pick(draw, model, kinds):
    """A module of these kinds, or one outside the model if it has none."""
    found = [each for each in model.modules() if isinstance(each, kinds)]
    return draw.choice(found or [each for each in Residual().modules() if isinstance(each, kinds)])


def plain_weight(draw, model):
    """A layer, and the name of a weight that no hook or parametrisation computes."""
    layers = [each for each in model.modules() if isinstance(each, (*CONVOLUTIONS, nn.RNNBase))]
    names = [
        (each, name) for each in layers for name in each._parameters if name in ("weight", "weight_hh_l0")
    ]
    return draw.choice(names or [(nn.Linear(2, 2), "weight")])


def write(draw, model):
    tensor = draw.choice(
        [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
    )
    draw.choice([tensor, tensor.data]).mul_(draw.uniform(0.5, 1.5))


def write_one_number(draw, model):
    draw.choice(list(model.parameters())).view(-1)[-1] += 0.5


def soft_update(draw, model):
    for parameter in model.parameters():
        parameter.data.lerp_(torch.randn_like(parameter) / 10, 0.1)


def new_data(draw, model):
    parameter = draw.choice(list(model.parameters()))
    parameter.data = parameter * 0.9


def new_parameter(draw, model):
    layer, name = plain_weight(draw, model)
    old = getattr(layer, name)
    setattr(layer, name, nn.Parameter(old.flip(0), old.requires_grad))


def load(draw, model):
    model.load_state_dict({name: value * 0.9 for name, value in model.state_dict().items()})


def reparametrise(draw, model):
    layer, name = plain_weight(draw, model)
    if isinstance(layer, CONVOLUTIONS):
        pruning = lambda layer, name: prune.l1_unstructured(layer, name, 0.3)  # noqa: E731
        needs_gradient = layer.weight.requires_grad
        draw.choice([pruning, nn.utils.weight_norm, parametrizations.weight_norm])(layer, name)
        layer.requires_grad_(needs_gradient)


def set_attribute(draw, model):
    name, value = draw.choice([("padding", (3,)), ("padding", (6,)), ("dilation", (1,)), ("stride", (1,))])
    setattr(pick(draw, model, CONVOLUTIONS), name, value)


def take_the_other_branch(draw, model):
    block = pick(draw, model, Residual)
    block.adds_first = not block.adds_first


def hook(draw, model):
    module = pick(draw, model, (*CONVOLUTIONS, nn.BatchNorm1d, Residual))
    module.register_forward_hook(lambda module, inputs, y: y * 0.5 + 0.1)
    torch.compiler.reset()  # Dynamo does not notice a new hook, whatever the back end


def replace(draw, model):
    pick(draw, model, Residual).activation = draw.choice([nn.Tanh, nn.ELU])()


def share(draw, model):
    model.append(draw.choice(list(model)))


def change_mode(draw, model):
    pick(draw, model, nn.BatchNorm1d).training = draw.random() < 0.5


ACTIONS = [
    *(write, write, write_one_number, soft_update, new_data, new_parameter, load, reparametrise),
    *(set_attribute, take_the_other_branch, hook, replace, share, change_mode),
]


def can_be_copied(model):
    is_computed = [
        torch.is_tensor(value) and value.grad_fn for m in model.modules() for value in vars(m).values()
    ]
    return not any(is_computed) and not any(map(parametrize.is_parametrized, model.modules()))


def features(model):
    return [each.features for each in model.modules() if hasattr(each, "features")]


def follow(seed, convert, ours_as=lambda model: model, theirs_as=lambda model: model, steps=10):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    theirs = nn.Sequential(Residual(), *[make() for make in draw.choices(BLOCKS, k=2)]).double().eval()
    ours = convert(copy.deepcopy(theirs))
    theirs.requires_grad_(convert is not freeze)
    for action in draw.choices(ACTIONS, k=steps):
        x = randn(2, WIDTH, draw.choice([21, 21, 30]))
        with torch.no_grad():
            for _ in range(draw.choice([1, 5])):
                oracle.assert_close(ours_as(ours)(x), theirs_as(theirs)(x), 1e-12)
            oracle.assert_close(features(ours), features(theirs), 1e-12)
            if draw.random() < 0.2:
                oracle.assert_close(ours[:2](x), theirs[:2](x), 1e-12)
            if draw.random() < 0.1 and can_be_copied(ours):
                ours, theirs = copy.deepcopy(ours), copy.deepcopy(theirs)
            choices = draw.random()
            for model in (ours, theirs):
                torch.manual_seed(seed)
                action(random.Random(choices), model)
        if draw.random() < 0.2 and not any(each.training for each in ours.modules()):
            run = {ours: ours_as(ours), theirs: theirs_as(theirs)}
            assert_alike(ours, theirs, lambda model, run=run, x=x: run[model](x), x.requires_grad_())


@pytest.mark.parametrize("convert", [accelerate, freeze])
@pytest.mark.parametrize("seed", range(10))
def test_converted(seed, convert):
    follow(seed, convert)


@pytest.mark.parametrize("seed, convert", [(100, freeze), (101, accelerate), (102, lambda model: model)])
def test_compiled(seed, convert):
    """Against the plain model under Dynamo, which has limits of its own."""
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=64):
        follow(
            seed,
            convert,
            lambda model: torch.compile(lambda x: model(x), backend="recurra"),
            lambda model: torch.compile(lambda x: model(x), backend="eager"),
            steps=6,
        )
