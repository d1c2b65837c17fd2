"""Write a checkpoint in other tools' formats, as whole tensors and in bounded memory.

`export` has the steps. `options` checks the arguments, `history` finds the checkpoints to average, and `selection`
picks the tensors. A format's `lay_out` describes its files as the parts of `layout`, and reads no tensor. `files`
then streams the checkpoints through those parts, by way of `conversion` for tensors that are cast or averaged.
"""
