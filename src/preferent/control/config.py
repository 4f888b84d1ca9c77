"""The options of the control commands. This module imports nothing heavy, to keep --help quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from preferent.common.config import (
    Config,
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    Port,
    PositiveFloat,
    PositiveInt,
)


@dataclass(frozen=True, kw_only=True)
class EnvConfig(Config):
    help_group = "Environment"

    env: Any
    """A Gymnasium id, or module:id. In Python, also a function that creates the environment."""
    env_options: tuple[str, ...] = ()
    """Keyword arguments for the environment, as KEY=VALUE. In Python, also a dict."""
    max_episode_steps: PositiveInt | None = None
    """Episode time limit. By default the environment's, or 1,000 if it declares none."""
    seed: NonNegativeInt = 0
    """Random seed for initialization, episodes and sampling."""


@dataclass(frozen=True, kw_only=True)
class VectorEnvConfig(EnvConfig):
    help_group = "Environment"

    envs: PositiveInt = 20
    """Number of parallel environments."""
    simulator: Literal["auto", "envpool", "gymnasium"] = "auto"
    """Backend for the training environments. auto selects EnvPool if it is installed and supports --env."""


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Config):
    help_group = "Evaluation"

    eval_episodes: PositiveInt = 30
    """Number of episodes on which the saved agent is evaluated."""
    video: bool = True
    """Record a video of the saved agent for the report."""


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(VectorEnvConfig, EvaluationOptions):
    help_group = "Run and optimizer"

    out: str | Path
    """The run directory. Repeating the command resumes the run."""
    max_steps: PositiveInt | None = None
    """Steps, summed over all environments. The default depends on the algorithm and the action space."""
    lr: NonNegativeFloat | None = None
    """Peak learning rate. The default depends on the algorithm and the action space."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """Learning-rate decay."""
    gamma: Fraction | None = None
    """Discount factor. By default 0.99; with continuous actions, it depends on the time limit."""
    save_every: PositiveInt | None = None
    """Environment steps between checkpoints. By default, a checkpoint every five minutes."""
    tracker: tuple[str, ...] = ()
    """Experiment trackers that also receive the metrics, such as tensorboard, wandb or mlflow."""


@dataclass(frozen=True, kw_only=True)
class EpsilonGreedyConfig(AlgorithmConfig):
    help_group = "Exploration"

    epsilon: Fraction = 0.1
    """Final probability of a random action in epsilon-greedy exploration."""
    exploration: Fraction = 0.2
    """Fraction of the steps over which that probability decays from 1 to --epsilon."""


@dataclass(frozen=True, kw_only=True)
class TabularConfig(EpsilonGreedyConfig):
    lr: Fraction | None = None
    """Peak step size of the temporal-difference update. By default 0.3."""


@dataclass(frozen=True, kw_only=True)
class QLearningConfig(TabularConfig):
    """Train with tabular Q-learning (off-policy temporal-difference control)."""


@dataclass(frozen=True, kw_only=True)
class SarsaConfig(TabularConfig):
    """Train with tabular SARSA (on-policy temporal-difference control)."""


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(AlgorithmConfig):
    help_group = "Network"

    hidden: tuple[PositiveInt, ...] = (64, 64)
    """Hidden layer sizes."""
    activation: Literal["tanh", "relu"] = "tanh"
    """Activation function. With relu, DQN's Q-values can diverge."""
    max_grad_norm: NonNegativeFloat = 0.5
    """Gradient clipping threshold (L2 norm, per network); 0 disables clipping."""


@dataclass(frozen=True, kw_only=True)
class DQNConfig(NetworkConfig, EpsilonGreedyConfig):
    """Train a Deep Q-Network (DQN), by default with Double DQN targets and n-step returns."""

    help_group = "DQN"

    epsilon: Fraction = 0.03
    max_grad_norm: NonNegativeFloat = 10.0
    rollout_steps: PositiveInt = 10
    """Steps per environment between training phases."""
    batch_size: PositiveInt = 128
    """Transitions per gradient update."""
    passes: PositiveInt = 16
    """Replay ratio: the mean number of times that a transition is sampled."""
    buffer_size: PositiveInt = 100_000
    """Replay buffer capacity, in transitions."""
    learning_starts: NonNegativeInt = 1000
    """Environment steps before the first update."""
    target_every: PositiveInt = 400
    """Environment steps between target network updates."""
    lookahead: PositiveInt = 5
    """n-step return length; 1 is the original DQN."""
    double: bool = True
    """Double DQN: the online network selects the next action, and the target network evaluates it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_size < self.envs:
            self.raise_invalid_option("buffer_size", f"at least --envs, which is {self.envs}")


@dataclass(frozen=True, kw_only=True)
class PolicyConfig(NetworkConfig):
    help_group = "Policy"

    entropy_weight: NonNegativeFloat = 0.0
    """Entropy coefficient."""
    initial_std: PositiveFloat = 0.6
    """Initial standard deviation of continuous actions, whose bounds are scaled to -1 and 1."""


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(PolicyConfig):
    """Train with REINFORCE, the Monte Carlo policy gradient."""

    help_group = "REINFORCE"

    envs: PositiveInt = 10
    """Number of parallel environments, and so of episodes per update."""
    baseline: Literal["none", "mean", "value"] = "value"
    """Baseline subtracted from the returns: none, the batch mean, or a learned value function."""
    reward_to_go: bool = True
    """Weight each action by the discounted rewards after it, instead of the episode's total return."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(PolicyConfig):
    help_group = "Rollouts and updates"

    rollout_steps: PositiveInt = 100
    """Steps per environment in each rollout."""
    gae_lambda: Fraction | None = None
    """GAE lambda; 0 gives the TD error. The default depends on the algorithm and the action space."""


@dataclass(frozen=True, kw_only=True)
class A2CConfig(ActorCriticConfig):
    """Train with synchronous Advantage Actor-Critic (A2C)."""

    rollout_steps: PositiveInt = 10


@dataclass(frozen=True, kw_only=True)
class MinibatchConfig(ActorCriticConfig):
    help_group = "Rollouts and updates"

    batch_size: PositiveInt = 250
    """Transitions per minibatch."""
    passes: PositiveInt | None = None
    """Epochs over each rollout. The default depends on the algorithm and the action space."""


@dataclass(frozen=True, kw_only=True)
class TRPOConfig(MinibatchConfig):
    """Train with Trust Region Policy Optimization (TRPO). --lr and --passes apply to the critic."""

    help_group = "TRPO"

    initial_std: PositiveFloat = 1.0
    target_kl: PositiveFloat | None = None
    """Maximum mean KL per update: by default 0.02, or 0.01 for continuous actions. --schedule decays it."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig(MinibatchConfig):
    """Train with Proximal Policy Optimization (PPO)."""

    help_group = "PPO"

    surrogate: Literal["clip", "penalty"] = "clip"
    """Surrogate objective: a clipped probability ratio, or an adaptive KL penalty."""
    clip: PositiveFloat = 0.2
    """PPO clip range for the probability ratio."""
    target_kl: PositiveFloat = 0.01
    """Target KL per rollout, for --surrogate penalty."""


@dataclass(frozen=True, kw_only=True)
class PrefsConfig(PPOConfig):
    """Train with PPO on a reward model learned from preferences between clips (Christiano et al. 2017)."""

    help_group = "Preferences"

    teacher: Literal["oracle", "noisy", "mistake", "myopic", "skip", "equal", "human"] = "oracle"
    """Source of the labels: a scripted teacher that reads the true reward, or human annotators."""
    labels: PositiveInt = 700
    """Number of clip pairs to query."""
    clip_length: PositiveInt = 50
    """Steps per clip."""
    guidelines: str | Path | None = None
    """Annotation guidelines, for --teacher human: a text file, or the text itself."""
    host: str = "127.0.0.1"
    """Address of the annotation server. Beyond loopback, its URL contains an access token."""
    port: Port = 0
    """Port of the annotation server, for --teacher human; 0 selects a free one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma == 1:
            self.raise_invalid_option("gamma", "below 1, or the absorbing state's value would be infinite")
        for name in ("guidelines", "host"):
            if self.teacher != "human" and getattr(self, name) != getattr(PrefsConfig, name):
                self.raise_invalid_option(name, "omitted without --teacher human")


@dataclass(frozen=True, kw_only=True)
class SavedAgentConfig(EnvConfig):
    help_group = "Agent"

    model: str | Path
    """A control run, or its model directory."""
    env: Any = None
    """A Gymnasium id, or module:id. By default the training environment, with its options."""
    sample: bool = False
    """Sample actions from the policy, as in training, instead of acting deterministically."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(SavedAgentConfig):
    """Evaluate a saved agent's mean return on the environment's reward."""

    help_group = "Evaluation"

    episodes: PositiveInt = 100
    """Number of evaluation episodes."""
    out: str | Path | None = None
    """A directory for the summary and the report. By default the result is only printed."""


@dataclass(frozen=True, kw_only=True)
class PlayConfig(SavedAgentConfig):
    """Record a video of a saved agent, without a display."""

    help_group = "Video"

    out: str | Path
    """A new .gif, .webp or .mp4 file."""
    episodes: PositiveInt = 1
    """Number of episodes to record."""
