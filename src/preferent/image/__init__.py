"""Preference fine-tuning of text-to-image diffusion models."""

from preferent.commands import Command
from preferent.image import config as _config

pretrain = Command(_config.PretrainConfig, "image.methods.pretraining:run_pretraining", extra="image")
sample = Command(_config.SampleConfig, "workflows.image_commands:write_samples", extra="image")
reward = Command(_config.RewardConfig, "image.methods.reward_model:train_reward_model", extra="image")
rwr = Command(_config.RWRConfig, "workflows.image_commands:run_rwr", extra="image")
ddpo = Command(_config.DDPOConfig, "workflows.image_commands:run_ddpo", extra="image")
dpok = Command(_config.DPOKConfig, "workflows.image_commands:run_dpok", extra="image")
dpo = Command(_config.DPOConfig, "workflows.image_commands:run_dpo", extra="image")
