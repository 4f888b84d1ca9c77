import pytest
import torch
from scipy.stats import chisquare

from preferent.text.generation.backend import SamplingParams
from preferent.text.generation.token_sampling import GREEDY_SAMPLE, sample_tokens, select_tokens
from tests.kernels.conftest import backend_device, fallback_messages  # noqa: F401

SAMPLE_COUNT, VOCAB_SIZE = 8_000, 520


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (300, 1), (0, 0.9), (20, 0.5)])
def test_sampled_tokens_follow_truncated_distribution(top_k, top_p):
    torch.manual_seed(0)
    probabilities = (0.5 * torch.randn(VOCAB_SIZE)).softmax(0)
    top_probs, top_ids = probabilities.sort(descending=True)
    top_probs = top_probs[: top_k or None] / top_probs[: top_k or None].sum()
    top_probs = top_probs[top_probs.cumsum(0) - top_probs < top_p].double()
    params = SamplingParams(top_k=top_k, top_p=top_p)
    tokens = select_tokens(probabilities.expand(SAMPLE_COUNT, -1), params, torch.rand(SAMPLE_COUNT, 2))
    counts = tokens.bincount(minlength=VOCAB_SIZE)[top_ids[: len(top_probs)]]
    assert counts.sum() == SAMPLE_COUNT
    assert chisquare(counts, SAMPLE_COUNT * top_probs / top_probs.sum()).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_sampled_tokens_log_probs_and_entropies_match_float64(backend_device, monkeypatch, temperature):  # noqa: F811
    monkeypatch.setattr("preferent.text.generation.token_sampling._MAX_CHUNK_LOGITS", 3 * 5000)
    torch.manual_seed(0)
    logits, uniform_samples = 3 * torch.randn(4, 5000), torch.rand(4, 2)
    logits[0, :4500] = logits[1, 300:] = -torch.inf
    logits[2, [4100, 77]] = 15  # Greedy decoding takes the first of a tie.
    uniform_samples[:2] = torch.tensor([[1 - 2**-24], [0]])
    uniform_samples[2] = GREEDY_SAMPLE
    logits[1, 299] = logits[0, 4500] = 9  # The two ends of the CDF.
    params = SamplingParams(temperature=temperature)
    distribution = torch.distributions.Categorical(logits=logits.double() / (temperature or 1))
    expected_tokens = select_tokens(distribution.probs, params, uniform_samples.double())
    expected = distribution.log_prob(expected_tokens).float(), distribution.entropy().float()

    outputs = sample_tokens(params, logits.to(backend_device), uniform_samples.to(backend_device))
    assert outputs[0].tolist() == expected_tokens.tolist()
    torch.testing.assert_close(outputs[1:], expected, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 5}, {"top_p": 0.9}])
def test_sampling_on_accelerator_reads_no_value(options):
    """A meta tensor has no values, so reading one raises."""
    logits, uniform_samples = torch.empty(3, VOCAB_SIZE, device="meta"), torch.empty(3, 2, device="meta")
    outputs = sample_tokens(SamplingParams(**options), logits, uniform_samples)
    assert [output.shape for output in outputs] == [(3,)] * 3
