"""The HTML pages: the training report, the layer explorer and the comparison of runs.

Each page is one self-contained file, with no network request and no absolute path. Only the
`training` and `explorer` subpackages import Keras, so that `convolt compare` starts quickly.
"""
