"""Exchange adapters with PEFT: `export` writes its folders, and `assemble` reads them."""
