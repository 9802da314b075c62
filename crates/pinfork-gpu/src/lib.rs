//! A buffer that the CPU and a GPU can both touch, and what fork does to it.
