"""All the policy, as pure functions over frozen values."""
