"""Programs that `scripts/soak` has found wrong at special values, or in narrow types."""

from generator import Case, verify


def test_adaptive_maximum_is_the_last_nan():
    case = Case(
        {
            "x0": "noise(2, 1, 56, dtype=torch.float32, holes=nan)",
        },
        [
            "v0 = F.adaptive_max_pool1d(x0, (40,), return_indices=True)[1]",
        ],
        outputs=["v0"],
    )
    verify(case)


def test_float8_may_accumulate_more_exactly():
    case = Case(
        {
            "x0": "noise(3, 9, 14, dtype=torch.float8_e5m2)[..., 1::2, :]",
            "w23": "torch.randint(3, (3,))",
        },
        [
            "v2 = aten._unsafe_index_put(x0, [self.w23], x0, True)",
        ],
        outputs=["v2"],
        shard=(-3,),
    )
    verify(case)
