"""Reads a fuzzer's bytes as a series of choices, so that even random bytes make likely input."""

import json


class Choices:
    """Once the bytes run out, each choice is the first one, which is always the plainest."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, bound):
        return next(self._bytes, 0) % bound

    def one_in(self, odds):
        return self.below(odds) == odds - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def usually(self, plain, odd, odds=8):
        return self.pick(odd) if self.one_in(odds) else plain

    def several(self, make, most):
        return [make() for _ in range(self.below(most + 1))]

    def text(self, tokens, most=8):
        """Tokens and now and then any byte, as `str` or `bytes` like the tokens."""
        return tokens[0][:0].join(self.several(lambda: self._token(tokens), most))

    def damaged(self, data, tokens, odds=3):
        """`data`, in which now and then a few short stretches are replaced."""
        while self.one_in(odds):
            start = (self.below(256) << 8 | self.below(256)) % (len(data) + 1)
            data = data[:start] + self.text(tokens, 2) + data[start + self.below(3) :]
        return data

    def cut(self, data):
        """`data` in pieces, none of them empty."""
        sizes = [1 + self.below(self.pick([1, 4, 32, 256])) for _ in range(1 + self.below(6))]
        pieces, start = [], 0
        while start < len(data):
            end = start + sizes[len(pieces) % len(sizes)]
            pieces.append(data[start:end])
            start = end
        return pieces

    def json(self, words, depth=2):
        """A JSON value whose keys and strings are made of `words`."""
        match self.below(5 if depth else 3):
            case 0:
                return self.pick([0, 7, -1, 2**53 - 1, 2**70, 1.0, 2.5, True, False, None])
            case 1 | 2:
                return self.text(words, 3)
            case 3:
                return self.several(lambda: self.json(words, depth - 1), 2)
        return dict(self.several(lambda: (self.pick(words), self.json(words, depth - 1)), 3))

    def spelled(self, members):
        """An object's members as JSON text, in any order and with any spacing."""
        members, shuffled = list(members.items()), {}
        while members:
            shuffled.update([members.pop(self.below(len(members)))])
        separators = self.pick([(",", ":"), (", ", ": "), (" ,\t", " :")])
        return json.dumps(shuffled, separators=separators, ensure_ascii=self.one_in(2)).encode()

    def _token(self, tokens):
        if not self.one_in(16):
            return self.pick(tokens)
        byte = bytes([self.below(256)])
        return byte if isinstance(tokens[0], bytes) else byte.decode("latin-1")
