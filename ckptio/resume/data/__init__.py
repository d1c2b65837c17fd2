"""The parts of `ckptio.resumable`.

A `Feed` runs passes over one loader. In each pass an order (`sampling`, `streams`) says what to fetch, and a
`Reader` fetches it, in this process or in each of the `workers`. `fitting` checks a saved position against
the loader of today.
"""
