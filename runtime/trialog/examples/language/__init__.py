"""A language model that uses meters, named validation sets and the ready callbacks."""
