"""A trial's state and the policy that acts on it, with no I/O and no clock."""
