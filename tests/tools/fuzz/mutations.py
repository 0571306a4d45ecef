"""Changes that keep an input close enough to sound to get past its first check."""

import re

_VALUES = re.compile(rb'(?<=[:,\[])(-?[0-9.]+|"[^"]*"(?!:)|null|true|false|\[[^\[\]]*\]|\{[^{}]*\})')
_NUMBERS = (0, 1, 2, 3, 5, 6, 8, 9, 48, -1, 65536, 2**31, 2**32, 2**48, 2**63, 2**64)
_OTHERS = (b"null", b"true", b"false", b'""', b'"../x"', b'"\\u001b"', b'"seed"', b'"raw"', b'"U8"', b"[]", b"{}")


def of_bytes(data, random):
    changed = bytearray(data)
    for _ in range(random.randint(1, 3)):
        place = random.randrange(min(len(changed), random.choice([24, 120, len(changed)])))
        changed[place] = random.choice([0, 255, random.randrange(256), changed[place] ^ 1 << random.randrange(8)])
    return bytes(changed[: random.choice([None, None, None, random.randrange(len(changed))])])


def of_json(data, random):
    """One value becomes an edge case, another value of the document, or two of itself."""
    values = list(_VALUES.finditer(data))
    if not values or random.random() < 0.15:
        return of_bytes(data, random) if data else data
    old = random.choice(values)
    number = str(random.choice(_NUMBERS)).encode()
    new = random.choice([number, number, random.choice(_OTHERS), random.choice(values)[0], old[0] + b"," + old[0]])
    if old[0][:1] == b"[" and random.random() < 0.7:
        return data[: old.start()] + b"[" + of_json(b"," + old[0][1:], random)[1:] + data[old.end() :]
    return data[: old.start()] + new + data[old.end() :]
