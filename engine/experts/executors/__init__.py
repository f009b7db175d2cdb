"""The ways to compute a layer's experts, each fed waves of pages by the paging driver."""
