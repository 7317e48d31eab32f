"""Recipes for the trainer of torchtitan 0.5. docs/guides/torchtitan.md says how to start them."""

from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

import dtensor_mlir as dtm


def llama() -> Trainer.Config:
    parallelism = ParallelismConfig(tensor_parallel_degree=2)
    return dtm.configure_torchtitan(llama3_debugmodel(parallelism=parallelism))


def deepseek() -> Trainer.Config:
    parallelism = ParallelismConfig(tensor_parallel_degree=2, expert_parallel_degree=2)
    return dtm.configure_torchtitan(deepseek_v3_debugmodel(parallelism=parallelism))
