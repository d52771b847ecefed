"""The programs that are measured: one for each library, each given a job as JSON.

They run in different environments, so they import nothing from the rest of the benchmarks.
"""
