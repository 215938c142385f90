from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from common.core.batches import Examples, chunks, shard, shuffled_batch
from common.core.keys import key
from common.data.splits.holding_out import hold_out
from common.training.gradients import merged, root

counts = st.integers(1, 60)
seeds = st.integers(0, 2**32 - 1)


@given(counts, counts, seeds)
def test_each_epoch_shows_every_example_once_in_full_batches(size, batch_size, seed):
    steps = range(1, 3 * size // batch_size + 2)
    batches = [shuffled_batch(size, batch_size, seed, step) for step in steps]
    assert {len(batch) for batch in batches} == {batch_size}
    shown = [index for batch in batches for index in batch]
    for epoch in range(3):
        assert sorted(shown[epoch * size : (epoch + 1) * size]) == list(range(size))


def test_order_differs_by_epoch_and_seed_but_not_by_what_was_asked_before():
    second = shuffled_batch(50, 50, 0, 2)
    assert second not in (shuffled_batch(50, 50, 0, 1), shuffled_batch(50, 50, 1, 2))
    assert shuffled_batch(50, 50, 0, 2) == second


@given(counts, counts, st.integers(1, 12))
def test_dealing_gives_each_position_to_one_process_in_order(batch_size, size, processes):
    runs = chunks(batch_size, size)
    hands = [shard(len(runs), processes, rank) for rank in range(processes)]
    assert [at for hand in hands for number in hand for at in runs[number]] == [*range(batch_size)]
    assert all(0 < len(run) <= size for run in runs)
    assert max(map(len, hands)) - min(map(len, hands)) <= 1
    assert len(hands[0]) > 0


@given(counts, counts, seeds)
def test_augmentation_does_not_depend_on_the_cut(batch_size, size, seed):
    def draws(runs, step=3):
        return [g.random() for run in runs for g in Examples(run, run, step, seed).generators()]

    whole = draws([range(batch_size)])
    assert draws(chunks(batch_size, size)) == whole
    assert len({*whole, *draws([range(batch_size)], step=4)}) == 2 * batch_size


def test_keys_tell_trailing_zeros_and_neighbouring_digits_apart():
    assert len({key(0, "a", *counters) for counters in [(), (0,), (0, 0), (1, 11), (11, 1)]}) == 5


@given(counts, st.integers(1, 12))
def test_the_exact_sum_has_one_bracketing_whoever_computes_the_leaves(leaves, processes):
    class Term(str):
        def __add__(self, other):
            return Term(f"({self}+{other})")

    def expected(first, count):
        if count == 1:
            return str(first)
        half = 2 ** ((count - 1).bit_length() - 1)
        return f"({expected(first, half)}+{expected(first + half, count - half)})"

    hands = [shard(leaves, processes, rank) for rank in range(processes)]
    shares = [merged((number, 1, Term(number)) for number in hand) for hand in hands]
    assert root(subtree for share in shares for subtree in share) == expected(0, leaves)
    assert max(map(len, shares)) <= 2 * leaves.bit_length()


@given(st.lists(st.integers(0, 4), min_size=1, max_size=80), st.floats(0, 0.99), seeds)
def test_holding_out_splits_each_group_in_proportion(groups, fraction, seed):
    kept, held = hold_out(groups, fraction, seed)
    assert sorted(kept + held) == list(range(len(groups)))
    assert kept
    assert bool(held) == (fraction > 0 and len(groups) > 1)
    assert abs(len(held) - fraction * len(groups)) <= 1
    taken = Counter(groups[index] for index in held)
    for group, size in Counter(groups).items():
        assert abs(taken[group] - size * len(held) / len(groups)) <= 1
