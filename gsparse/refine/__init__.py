"""Lets a language model rewrite a tuned kernel, under a judge. See docs/guide/refinement.md.

In each round of `loop`, a `prompt` goes to the `chat` server. The `judge` has the answer pass `screening`, and has the
`examiner` verify and time it in a child process. A winner goes into the `store`.
"""
