/* GGUF stores only the name that llama.cpp gives a pre-tokenizer. These are the splits that each name stands for, as
 * the models' own tokenizers have them, in Oniguruma's syntax. */
#include <string.h>

#include "daemon/checkpoint/vocabulary/builder.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?" /* the one character that may come before a word */
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define DIGIT "\\p{N}"
#define THREE_DIGITS "\\p{N}{1,3}"
#define WORDS(digits) CONTRACTION "|" LEAD "\\p{L}+|" digits "|" SYMBOLS "[\\r\\n]*|" SPACES

/* These split a word where lower case turns to upper. */
#define UPPER(except) "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}" except "]"
#define LOWER(except) "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}" except "]"
#define CASED_WORDS(except, tail)                                                                                      \
    LEAD UPPER(except) "*" LOWER(except) "+" tail "|" LEAD UPPER(except) "+" LOWER(except) "*" tail

#define HAN_AND_KANA "[\\x{4e00}-\\x{9fa5}\\x{3040}-\\x{30ff}]+"
#define DEEPSEEK_CJK "[\\x{4e00}-\\x{9fa5}\\x{800}-\\x{4e00}\\x{ac00}-\\x{d7ff}]+"

const char gpt2_pattern[] = "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+|" SYMBOLS "|\\s+(?!\\S)|\\s+";

static const char llama3[] = WORDS(THREE_DIGITS);
static const char qwen2[] = WORDS(DIGIT);
static const char qwen35[] =
    CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|" DIGIT "| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES;
static const char tekken[] = CASED_WORDS("", "") "|" DIGIT "|" SYMBOLS "[\\r\\n/]*|" SPACES;
static const char gpt4o[] = CASED_WORDS("", CONTRACTION "?") "|" THREE_DIGITS "|" SYMBOLS "[\\r\\n/]*|" SPACES;
static const char kimi[] =
    "\\p{Han}+|" CASED_WORDS("&&[^\\p{Han}]", CONTRACTION "?") "|" THREE_DIGITS "|" SYMBOLS "[\\r\\n]*|" SPACES;

static const char deepseek_v3[] =
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES;
static const char deepseek_symbols[] =
    "\\s?[!-/:-~\\x{ff01}-\\x{ff0f}\\x{ff1a}-\\x{ff5e}\\x{2018}-\\x{201f}\\x{3000}-\\x{3002}]+";
/* The letters that have case, in the Unicode of its day. */
static const char deepseek_letters[] =
    "\\s?["
    "A-Za-z\\x{b5}\\x{c0}-\\x{d6}\\x{d8}-\\x{f6}\\x{f8}-\\x{1ba}\\x{1bc}-\\x{1bf}\\x{1c4}-\\x{293}\\x{295}-\\x{2af}"
    "\\x{370}-\\x{373}\\x{376}\\x{377}\\x{37b}-\\x{37d}\\x{37f}\\x{386}\\x{388}-\\x{38a}\\x{38c}\\x{38e}-\\x{3a1}"
    "\\x{3a3}-\\x{3f5}\\x{3f7}-\\x{481}\\x{48a}-\\x{52f}\\x{531}-\\x{556}\\x{10a0}-\\x{10c5}\\x{13a0}-\\x{13f5}"
    "\\x{13f8}-\\x{13fd}\\x{1c90}-\\x{1cba}\\x{1cbd}-\\x{1cbf}\\x{1d00}-\\x{1d2b}\\x{1d6b}-\\x{1d77}\\x{1d79}-\\x{1d9a}"
    "\\x{1e00}-\\x{1f15}\\x{1f18}-\\x{1f1d}\\x{1f20}-\\x{1f45}\\x{1f48}-\\x{1f4d}\\x{1f50}-\\x{1f57}\\x{1f59}\\x{1f5b}"
    "\\x{1f5d}\\x{1f5f}-\\x{1f7d}\\x{1f80}-\\x{1fb4}\\x{1fb6}-\\x{1fbc}\\x{1fbe}\\x{1fc2}-\\x{1fc4}\\x{1fc6}-\\x{1fcc}"
    "\\x{1fd0}-\\x{1fd3}\\x{1fd6}-\\x{1fdb}\\x{1fe0}-\\x{1fec}\\x{1ff2}-\\x{1ff4}\\x{1ff6}-\\x{1ffc}\\x{2102}\\x{2107}"
    "\\x{210a}-\\x{2113}\\x{2115}\\x{2119}-\\x{211d}\\x{2124}\\x{2126}\\x{2128}\\x{212a}-\\x{212d}\\x{212f}-\\x{2134}"
    "\\x{2139}\\x{213c}-\\x{213f}\\x{2145}-\\x{2149}\\x{214e}\\x{2183}\\x{2184}\\x{2c00}-\\x{2c7b}\\x{2c7e}-\\x{2ce4}"
    "\\x{2ceb}-\\x{2cee}\\x{2cf2}\\x{2cf3}\\x{a640}-\\x{a66d}\\x{a680}-\\x{a69b}\\x{a722}-\\x{a76f}\\x{a771}-\\x{a787}"
    "\\x{a78b}-\\x{a78e}\\x{ab70}-\\x{abbf}\\x{fb00}-\\x{fb06}\\x{fb13}-\\x{fb17}\\x{ff21}-\\x{ff3a}\\x{ff41}-\\x{ff5a}"
    "\\x{10400}-\\x{1044f}\\x{104b0}-\\x{104d3}\\x{104d8}-\\x{104fb}\\x{10c80}-\\x{10cb2}\\x{10cc0}-\\x{10cf2}"
    "\\x{118a0}-\\x{118df}\\x{1e900}-\\x{1e943}"
    "]+";

static const char seed_coder[] = CONTRACTION "|" LEAD "\\p{L}+|" DIGIT "|" SYMBOLS "|" SPACES;
static const char ufakzeka[] = LEAD "\\p{L}+|" DIGIT "|" SYMBOLS "[\\r\\n]*|" SPACES;
static const char bloom[] = " ?[^(\\s|.,!?\\x{2026}\\x{3002}\\x{ff0c}\\x{3001}\\x{964}\\x{6d4}\\x{60c})]+";
static const char youtu_scripts[] =
    "[\\x{ac00}-\\x{d7a3}\\x{3131}-\\x{318e}]+|"
    "[\\x{ff01}\\x{2026}\\x{201c}\\x{201d}\\x{2018}\\x{2019}\\x{2014}\\x{ff1a}\\x{ff1b}\\x{ff0c}\\x{3001}-\\x{303f}"
    "\\x{fe30}-\\x{fe4f}]+|[\\x{3105}-\\x{312f}]+|" HAN_AND_KANA;
static const char youtu_words[] = CASED_WORDS("", CONTRACTION "?") "|" DIGIT "|" SYMBOLS "[\\r\\n/]*|" SPACES;
/* Digits are grouped in threes from the right. */
static const char tekken_num3[] =
    CASED_WORDS("", "") "|" THREE_DIGITS "(?=(?:\\p{N}{3})*(?!\\p{N}))|\\p{N}{1,2}|" SYMBOLS "[\\r\\n/]*|" SPACES;

#define PATTERNS(...)                                                                                                  \
    .patterns = (const char *const[]) {                                                                                \
        __VA_ARGS__, NULL                                                                                              \
    }

static const struct pre_tokenizer table[] = {
    {"gpt-2 phi-2 gigachat mellum a.x-4.0 exaone4 jais trillion granite-docling", PATTERNS(gpt2_pattern)},
    {"olmo mpt", PATTERNS(gpt2_pattern), .nfc = true},
    {"smollm refact starcoder command-r codeshell exaone minerva-7b mellum2", PATTERNS(DIGIT, gpt2_pattern)},
    {"llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2", PATTERNS(llama3), .whole_words = true,
     .adds_bos = true},
    {"dbrx smaug-bpe chatglm-bpe", PATTERNS(llama3)},
    {"glm4 glm5", PATTERNS(llama3), .whole_words = true},
    {"qwen2 deepseek-r1-qwen", PATTERNS(qwen2), .nfc = true},
    {"megrez kormo f2llmv2 domyn-edge stablelm2 hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe",
     PATTERNS(qwen2)},
    {"qwen35", PATTERNS(qwen35), .nfc = true},
    {"deepseek-llm", PATTERNS("[\\r\\n]", deepseek_letters, deepseek_symbols, TRAILING_SPACE, DEEPSEEK_CJK, DIGIT)},
    {"deepseek-coder", PATTERNS("[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_CJK, DIGIT)},
    {"deepseek-v3 joyai-llm hunyuan-dense hy_v4", PATTERNS(THREE_DIGITS, HAN_AND_KANA, deepseek_v3)},
    {"kimi-k2", PATTERNS(kimi), .whole_words = true},
    {"tekken pixtral", PATTERNS(tekken), .whole_words = true, .adds_bos = true},
    {"gpt-4o llama4 minimax-m2 kanana2 talkie", PATTERNS(gpt4o)},
    {"tekken-num3", PATTERNS(tekken_num3), .whole_words = true, .adds_bos = true},
    {"minicpm5", PATTERNS(THREE_DIGITS, WORDS("\\p{N}+")), .whole_words = true},
    {"youtu", PATTERNS(youtu_scripts, youtu_words), .whole_words = true},
    {"seed-coder", PATTERNS(seed_coder)},
    {"ufakzeka", PATTERNS(ufakzeka)},
    {"poro-chat bloom gpt3-finnish", PATTERNS(bloom)},
    {"viking", PATTERNS(bloom, DIGIT)},
    {"falcon", PATTERNS("[\\p{P}$+<=>^~|`]+", gpt2_pattern, "[0-9][0-9][0-9]")},
    {"default", PATTERNS("[\\p{P}$+<=>^~|]+", gpt2_pattern, "\\p{N}+", "[0-9][0-9][0-9]")},
};

const struct pre_tokenizer *pre_tokenizer_at(size_t index) {
    return index < sizeof table / sizeof *table ? &table[index] : NULL;
}

const struct pre_tokenizer *pre_tokenizer_find(struct metadata_text name, struct error *error) {
    for (size_t i = 0; i < sizeof table / sizeof *table; i++) {
        for (const char *word = table[i].names; *word; word += strspn(word, " ")) {
            size_t length = strcspn(word, " ");
            if (length == (size_t)name.length && !memcmp(word, name.bytes, length)) return &table[i];
            word += length;
        }
    }
    error_set(error,
              "kmoe does not know the pre-tokenizer \"%.*s\"; use the model's Hugging Face folder, whose "
              "tokenizer.json spells it out",
              TEXT_SHOWN(name));
    return NULL;
}

bool builder_use_pre_tokenizer(struct vocabulary_builder *builder, const struct pre_tokenizer *pre) {
    builder->message.whole_words = pre->whole_words;
    for (const char *const *pattern = pre->patterns; *pattern; pattern++)
        if (!builder_add_step(builder, STAGE_PRE_TOKENIZER, KMOE__TEXT_STEP_KIND__TEXT_STEP_KIND_SPLIT, *pattern, NULL))
            return false;
    return true;
}
