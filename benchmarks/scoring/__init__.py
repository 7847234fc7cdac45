"""`make bench-scoring`: lm-evaluation-harness on Lockstep and on its own `hf` backend."""
