"""The base of every control algorithm: resolve the defaults, train, save, and evaluate the saved agent."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import numpy as np

from preferent.common.formatting import format_count
from preferent.control.agent import Agent, AgentKind
from preferent.control.config import AlgorithmConfig, NetworkConfig
from preferent.control.envs.env_factory import EnvFactory
from preferent.control.envs.vector_env import TRAINING_STREAM, VectorEnv
from preferent.control.evaluation import evaluate_policy, record_report_video
from preferent.control.state import StateDict, copy_state, prefix_keys
from preferent.control.training_loop import ControlTrainingLoop, Metrics, read_checkpoint
from preferent.distributed.context import DistributedContext
from preferent.errors import EnvError
from preferent.optim.lr_schedule import compute_lr_decay
from preferent.runs.run_directory import RunDirectory
from preferent.runs.summary import EvaluationResult, Summary
from preferent.runs.trackers import validate_tracker_names

logger = logging.getLogger(__name__)

_MAX_TABLE_ENTRIES = 10_000_000
_COMMANDS_BY_AGENT_KIND = {
    "table": ["q-learning", "sarsa"],
    "values": ["dqn"],
    "policy": ["reinforce", "a2c", "trpo", "ppo"],
}


class Algorithm[ConfigType: AlgorithmConfig](ABC):
    """An algorithm implements `train_iteration`, and extends `state_dict` with the arrays that it updates.

    Attributes:
        defaults: Values for the options that are None.
        continuous_defaults: Overrides of `defaults` for a continuous action space.
        staggers_episodes: Whether to apply `VectorEnv.stagger_first_episodes`.
        artifacts: See `RunDirectory`.
        rng: The only source of randomness in `train_iteration`. The loop reseeds it every round.
    """

    command_group: ClassVar[str] = "control"
    command: ClassVar[str]
    agent_kind: ClassVar[AgentKind]
    defaults: ClassVar[dict[str, Any]]
    continuous_defaults: ClassVar[dict[str, Any]] = {}
    staggers_episodes: ClassVar[bool] = False
    artifacts: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: ConfigType) -> None:
        validate_tracker_names(config.tracker)
        self._requested_config = config
        self.env_factory = self.build_env_factory(config)
        self._validate_spaces()
        self.config = config = self._apply_defaults(config)
        assert config.max_steps and config.lr is not None and config.gamma is not None
        self.max_steps, self.gamma, self._peak_lr = config.max_steps, config.gamma, config.lr
        self.agent = self._build_agent()
        self.rng = np.random.default_rng(config.seed)

    @cached_property
    def vector_env(self) -> VectorEnv:
        """The training environments. They are created on first access, so a finished run creates none."""
        config = self.config
        return VectorEnv(self.env_factory, config.envs, (config.seed, TRAINING_STREAM), config.simulator)

    @property
    def progress(self) -> float:
        """The fraction of `max_steps` that has been taken."""
        return self.vector_env.step_count / self.max_steps

    def build_env_factory(self, config: ConfigType) -> EnvFactory:
        return EnvFactory(config)

    def on_round_start(self, should_stop: Callable[[], bool]) -> None:  # noqa: B027
        """Runs before each round. It may block, but must return once `should_stop()` is true."""

    @abstractmethod
    def train_iteration(self) -> Metrics:
        """Step `vector_env` at least once, and update the agent."""

    def get_learning_rate(self) -> float:
        return self._peak_lr * compute_lr_decay(self.config.schedule, self.progress)

    def limit_rollout_length(self, requested_length: int) -> int:
        """Return the steps per environment, shortened so as not to exceed `max_steps`."""
        return min(requested_length, (self.max_steps - self.vector_env.step_count) // self.config.envs)

    def state_dict(self) -> StateDict:
        return prefix_keys("agent", self.agent.state_dict())

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        copy_state(state, self.state_dict())

    def execute(self) -> Summary:
        distributed = DistributedContext()
        distributed.require_single_process(self.command)
        command = f"{self.command_group} {self.command}"
        run = RunDirectory(
            command,
            self.config,
            self.max_steps,
            {},
            distributed,
            self.artifacts,
            requested_config=self._requested_config,
        )
        return run.execute(lambda: self._complete_run(run))

    def train(self, run: RunDirectory) -> None:
        logger.info(
            f"Training on {self.env_factory.name} for {self.max_steps:,} steps, "
            f"in {format_count(self.config.envs, 'environment')}."
        )
        with closing(self.vector_env):
            if self.staggers_episodes:
                self.vector_env.stagger_first_episodes()
            ControlTrainingLoop(run, self, self.vector_env).train()

    def evaluate_agent(self, run: RunDirectory, saved_agent: Agent) -> EvaluationResult:
        logger.info("The agent is saved. Evaluating it on new episodes.")
        config, untrained_agent = self.config, self._build_agent()
        # The baseline shares the normalization, so that a gain from normalization alone does not count.
        untrained_agent.encoder = saved_agent.encoder
        result = evaluate_policy(
            self.env_factory,
            saved_agent.select_actions,
            config.eval_episodes,
            config.seed,
            untrained_agent.select_actions,
        )
        if config.video:
            video_path = run.path / f"step-{run.total_steps}.gif"
            record_report_video(self.env_factory, saved_agent.act, config.seed, video_path, result)
        return result

    def _complete_run(self, run: RunDirectory) -> Summary:
        if not run.model_directory.exists():
            self.train(run)
            run.save_model(self.agent.save)
        elif state := read_checkpoint(run):
            self.load_state_dict(state)  # Evaluation may need more than the agent, such as a reward model.
        return run.finish(self.evaluate_agent(run, Agent.load(run.model_directory)))

    def _build_agent(self) -> Agent:
        """Return an agent with the initial parameters."""
        config, env_config = self.config, self.env_factory.get_env_config()
        specs = self.env_factory.observation_spec, self.env_factory.action_spec
        if not isinstance(config, NetworkConfig):
            return Agent(*specs, self.agent_kind, env_config=env_config)
        agent = Agent(*specs, self.agent_kind, config.hidden, config.activation, env_config)
        agent.model.initialize_orthogonal(np.random.default_rng(config.seed), output_gain=0.01)
        return agent

    def _apply_defaults(self, config: ConfigType) -> ConfigType:
        defaults: dict[str, Any] = {"gamma": 0.99} | self.defaults
        if not self.env_factory.action_spec.discrete:
            # Continuous control learns fastest with an effective horizon of about a fifth of an episode.
            defaults["gamma"] = round(min(0.995, max(0.9, 1 - 5 / self.env_factory.max_episode_steps)), 3)
            defaults |= self.continuous_defaults
        resolved = {name: value for name, value in defaults.items() if getattr(config, name) is None}
        max_steps = config.max_steps or resolved["max_steps"]
        if max_steps < config.envs:
            config.raise_invalid_option("max_steps", f"at least --envs, which is {config.envs}")
        resolved["max_steps"] = max_steps - max_steps % config.envs
        resolved["simulator"] = self.env_factory.resolve_backend_name(config.simulator)
        return replace(config, **resolved)

    def _validate_spaces(self) -> None:
        observation_spec, action_spec = self.env_factory.observation_spec, self.env_factory.action_spec
        unmet_requirements = {}  # By agent kind.
        if not action_spec.discrete:
            unmet_requirements = dict.fromkeys(
                ["table", "values"], "discrete actions, and these are continuous"
            )
        elif not observation_spec.is_discrete:
            unmet_requirements["table"] = "discrete observations, and these are continuous"
        elif prod(observation_spec.sizes) * action_spec.size > _MAX_TABLE_ENTRIES:
            unmet_requirements["table"] = (
                f"a table of at most {_MAX_TABLE_ENTRIES:,} values, and this is larger"
            )
        if self.agent_kind in unmet_requirements:
            alternatives = [
                command
                for kind, commands in _COMMANDS_BY_AGENT_KIND.items()
                if kind not in unmet_requirements
                for command in commands
            ]
            raise EnvError(
                f"{self.command} does not support --env {self.env_factory.name}: it needs "
                f"{unmet_requirements[self.agent_kind]}. Use one of {', '.join(alternatives)}."
            )
