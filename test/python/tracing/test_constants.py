"""Tensors that an export writes into its graph."""

import pytest
import torch
from torch import nn

import dtensor_mlir as dtm
from command_line import assert_results, empty_folder, run_graph  # noqa: F401

pytestmark = pytest.mark.no_gpu

X = torch.randn(3, 4)


class Tables(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("stored", torch.randn(4))
        mask, scale = torch.ones(3, 4).tril().bool(), torch.randn(4, 3).bfloat16().T
        tables = {"mask": mask, "twin": mask.clone(), "scale": scale, "shift": torch.tensor(2)}
        tables |= {"turn": torch.randn(4, dtype=torch.complex64), "none": torch.ones(0)}
        for name, table in tables.items():
            self.register_buffer(name, table, persistent=False)

    def forward(self, x):
        y = super().forward(x) * self.mask * self.twin * self.scale + self.shift + self.none.sum()
        return {"y": y * self.turn.imag + self.stored + torch.tensor([1.0, 2.0, 3.0, 4.0])}


def test_the_graph_takes_only_the_inputs_and_the_state_dict():
    model = Tables()
    graph = dtm.export(model, (X,), mesh={"tp": 2}, plan="colwise_rep", constants=True)
    graph.save("graph.mlir")
    assert graph.text.count("dense<[[true") == 1
    assert 'dtensor.name = "stored"' in graph.text
    assert_results(run_graph(x=X, **model.state_dict()), model(X))


@pytest.mark.parametrize(
    "view", [torch.arange(2.0, 6.0)[::4], torch.tensor(2 + 3j).conj().imag], ids=["step", "sign"]
)
def test_a_view_of_one_element(view):
    dtm.export(lambda x: {"y": x * view}, (X,), mesh={"tp": 1}, constants=True).save("graph.mlir")
    assert_results(run_graph(x=X), {"y": X * view})


def test_a_buffer_with_a_symbolic_size_stays_an_argument():
    model, rows = nn.Module(), torch.randn(3, 4)
    model.register_buffer("rows", torch.zeros(5, 4), persistent=False)
    model.forward = lambda x: {"y": x * model.rows.sum(0) / model.rows.shape[0]}
    graph = dtm.export(model, (X,), mesh={"tp": 1}, symbolic=["self.rows.0"], constants=True)
    graph.save("graph.mlir")
    assert_results(run_graph(x=X, rows=rows), {"y": X * rows.mean(0)})


def test_a_buffer_that_each_call_overwrites_first_is_a_temporary():
    model = Tables()
    model.forward = lambda x: {"y": x * model.mask.copy_(x > 0) + model.twin}
    dtm.export(model, (X,), mesh={"tp": 2}, constants=True).save("graph.mlir")
    assert_results(run_graph(x=X, **model.state_dict()), model(X))


@pytest.mark.parametrize(
    "forward", [lambda shift: shift.add_(1), lambda shift: (shift.clone(), shift.fill_(1))[0]]
)
def test_a_write_to_a_constant_that_was_read_is_an_error(forward):
    model = Tables()
    model.forward = lambda x: forward(model.shift)
    with pytest.raises(dtm.Error, match="writes to 'shift', so it cannot be a constant"):
        dtm.export(model, (X,), mesh={"tp": 2}, constants=True)
