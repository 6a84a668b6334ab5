"""What the patches need that knows Megatron's insides. Imported only once a hook runs."""
