"""`make bench`: Lockstep against its peers on this machine, taking turns in one run."""
