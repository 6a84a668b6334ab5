"""What the patches need that knows Megatron's insides. All but `arguments` are imported only once a hook runs."""
