"""The concurrency benchmark.

Each measurement runs in a process of its own, which imports this package under the name `benchmark`. Only
`subject` and `stress` import Callboard there, so other frameworks can be measured in their own environments.
"""
