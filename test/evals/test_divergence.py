import torch

from harness.quality.measures import TOP_TOKENS, divergences


def test_taking_unlikely_tokens_together_gives_a_close_lower_bound():
    torch.manual_seed(0)
    logits = torch.randn(50, 2000) * 5
    truth = logits.log_softmax(1)
    found = (logits + torch.randn(50, 2000) * 0.4).log_softmax(1)
    exact = (truth.exp() * (truth - found)).sum(1)
    estimate = divergences(truth, *found.topk(TOP_TOKENS))
    assert (estimate <= exact + 1e-5).all()
    assert estimate.mean() > 0.95 * exact.mean()
    assert divergences(truth, *truth.topk(TOP_TOKENS)).abs().max() < 1e-9
