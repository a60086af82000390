"""One file for each method. Read `rtn`, then `gptq`, then `corrected`. `common.method` says what a method provides.

A layer computes Y = X Wᵀ. W is (outputs, inputs), and X is (tokens, inputs). Ŵ is the quantized weight
and E = W − Ŵ its error. The Hessian H = XᵀX says how much each error matters: the squared error of the
layer's output is tr(E H Eᵀ). Everything here computes in float32, on the device of its arguments.
"""
