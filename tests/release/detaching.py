"""A checkpoint knows a lambda by its file's name and its line, so neither may change here."""


def as_a_lambda(handler):
    return lambda moment: handler(moment)
