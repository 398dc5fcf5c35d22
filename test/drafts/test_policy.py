"""The draft's length, on a simulated clock."""

import random

import pytest

from sglang_cohere.host.cpu.drafting.policy import AdaptiveLength

MOST_DRAFTS = 11
PROMPT_TOKENS = 50
REPLY_STEPS = 200


def speedup(acceptance, draft_cost, free_rows, batch=1, steps=4000, noise=0.1):
    """A step takes 1 while memory sets its pace, and beyond `free_rows` grows with its rows.

    `acceptance` maps the step's number to the chance that a draft is right. It is always sure.
    """
    generator = random.Random(0)
    policy = AdaptiveLength()

    def timed(rows, cost=1):
        return cost * max(1, rows / free_rows) * generator.uniform(1 - noise, 1 + noise)

    tokens = seconds = 0
    behind = PROMPT_TOKENS
    for step in range(steps):
        rounds, depth, chance = [], 0, 1
        is_going = policy.starts(batch, batch, [behind] * batch, REPLY_STEPS)
        while is_going:
            rounds.append((batch * behind, timed(batch * behind, draft_cost)))
            behind = 1
            chance *= policy.chance(0.95)
            if is_going := all(policy.keeps(chance, batch * (depth + 1) + n) for n in range(batch)):
                depth += 1
                rows = batch * (depth + 1)
                is_going = depth < MOST_DRAFTS and policy.continues([chance] * batch, rows)
        accepted = [
            next((n for n in range(depth) if generator.random() > acceptance(step)), depth)
            for _ in range(batch)
        ]
        taken = timed(batch * (depth + 1))
        policy.note(batch * (depth + 1), taken, rounds, [([0.95] * depth, n) for n in accepted])
        behind = 1 if rounds else behind + 1
        if step % REPLY_STEPS == REPLY_STEPS - 1:
            behind = PROMPT_TOKENS
        tokens += batch + sum(accepted)
        seconds += taken + sum(spent for _, spent in rounds)
    return tokens / seconds / (batch / max(1, batch / free_rows))


@pytest.mark.parametrize("acceptance", [0, 0.3, 0.9])
@pytest.mark.parametrize("draft_cost", [0.05, 0.3, 1])
@pytest.mark.parametrize(("batch", "free_rows"), [(1, 1), (1, 4), (4, 4), (8, 4)])
def test_draft_never_costs_more_than_a_twentieth(acceptance, draft_cost, batch, free_rows):
    assert speedup(lambda _: acceptance, draft_cost, free_rows, batch) > 0.95


@pytest.mark.parametrize(("acceptance", "draft_cost"), [(0.6, 0.1), (0.8, 0.1), (0.95, 0.05)])
def test_good_draft_comes_near_the_best_fixed_length(acceptance, draft_cost):
    best = max(
        sum(acceptance**n for n in range(depth + 1))
        / (max(1, (depth + 1) / 6) + depth * draft_cost)
        for depth in range(MOST_DRAFTS + 1)
    )
    assert speedup(lambda _: acceptance, draft_cost, free_rows=6) > 0.9 * best


def test_drafting_resumes_when_the_text_turns_predictable():
    assert speedup(lambda step: 0.9 * (step > 500), 0.1, free_rows=6) > 2
