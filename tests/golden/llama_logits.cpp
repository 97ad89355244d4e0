// Usage: llama_logits MODEL TOKEN...  Writes llama.cpp's float32 logits after each token to stdout.
#include <cstdio>
#include <cstdlib>

#include "llama.h"

int main(int argc, char **argv) {
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params params = llama_context_default_params();
    params.n_threads = params.n_threads_batch = 1;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context *context = llama_init_from_model(model, params);
    const int vocab_size = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int index = 2; index < argc; index++) {
        llama_token token = std::atoi(argv[index]);
        if (llama_decode(context, llama_batch_get_one(&token, 1))) return 1;
        std::fwrite(llama_get_logits_ith(context, -1), sizeof(float), vocab_size, stdout);
    }
}
