"""The plans and steps that ship. They use only public names of the layers below."""
