"""NCCL, Gloo or shared memory carries an axis's messages."""
