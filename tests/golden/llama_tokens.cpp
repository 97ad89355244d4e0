// Usage: llama_tokens MODEL  Writes a line of llama.cpp's token ids for each text on stdin, which a NUL ends.
#include <iostream>
#include <string>
#include <vector>

#include "llama.h"

int main(int, char **argv) {
    llama_model_params params = llama_model_default_params();
    params.vocab_only = true;
    llama_model *model = llama_model_load_from_file(argv[1], params);
    if (!model) return 1;
    const llama_vocab *vocab = llama_model_get_vocab(model);
    for (std::string text; std::getline(std::cin, text, '\0'); std::cout << '\n') {
        std::vector<llama_token> ids(text.size() + 2);
        ids.resize(llama_tokenize(vocab, text.data(), text.size(), ids.data(), ids.size(), true, false));
        for (llama_token id : ids) std::cout << id << ' ';
    }
}
