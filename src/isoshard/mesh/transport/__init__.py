"""What carries an axis's messages: NCCL, Gloo or shared memory."""
