"""Damages packed values, one place at a time."""

ODDITIES = (None, True, -1, 0, 1, 3, 33, 34, 2**63, 1.5, "", "x", b"", bytes(8), (), (0,), ((),))


def mutate(value, rng):
    if type(value) is not tuple or not value or rng.random() < 0.12:
        return rng.choice(ODDITIES)
    position = rng.randrange(len(value))
    middle = rng.choices([[mutate(value[position], rng)], [], [value[position]] * 2], [12, 1, 1])[0]
    return (*value[:position], *middle, *value[position + 1 :])
