"""Train a model on what people prefer, and learn whether it worked.

Each command takes the fields of its config as keywords. It imports its libraries when it is called.
"""

from typing import TYPE_CHECKING

from preferent import data
from preferent.annotation.config import annotate, labels
from preferent.commands import Command, import_command_group
from preferent.common.logging_setup import configure_logging
from preferent.errors import UserError
from preferent.runs.reporting.html_report import report
from preferent.text import config as _text
from preferent.text.judges.config import JudgeConfig as _JudgeConfig
from preferent.workflows import config as _workflows
from preferent.workflows.deployment import config as _deployment

if TYPE_CHECKING:
    from preferent import behavior, control, image
else:
    __getattr__ = import_command_group

__all__ = [
    "UserError",
    "align",
    "annotate",
    "behavior",
    "chat",
    "control",
    "data",
    "distill",
    "dpo",
    "eval",
    "export",
    "grpo",
    "image",
    "judge",
    "kto",
    "labels",
    "ppo",
    "reinforce",
    "report",
    "reward",
    "sample",
    "score",
    "sft",
]

configure_logging()

sft = Command(_text.SFTConfig, "text.sft:train_sft")
reward = Command(_text.RewardConfig, "text.reward_model:train_reward_model")
dpo = Command(_text.DPOConfig, "text.dpo:train_dpo")
kto = Command(_text.KTOConfig, "text.kto:train_kto")
grpo = Command(_text.GRPOConfig, "text.grpo:train_grpo")
ppo = Command(_text.PPOConfig, "text.ppo:train_ppo")
reinforce = Command(_text.ReinforceConfig, "text.reinforce:train_reinforce")
distill = Command(_text.DistillConfig, "text.distill:train_distill")
sample = Command(_text.SampleConfig, "text.sample:sample_completions")
score = Command(_text.ScoreConfig, "text.score:score_data")
judge = Command(_JudgeConfig, "text.judge:judge")
eval = Command(_workflows.EvalConfig, "workflows.win_rate.evaluation:evaluate")
align = Command(_workflows.AlignConfig, "workflows.align.pipeline:align", positional="recipe")
chat = Command(_deployment.ChatConfig, "workflows.deployment.chat:run_chat", positional="model")
export = Command(_deployment.ExportConfig, "workflows.deployment.export:export_model", positional="model")
