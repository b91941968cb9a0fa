// An elimination plan: 32-bit words, which say how tables are multiplied two at a time.
//
// All tables lie in one buffer, each with its variables in the order of their elimination. The
// *leaves* come first: the factors in use, a table of evidence for each variable in use, and for a
// joint query a table of ones. Then come the constant one and the products. A table's *complement*
// is the product of all the leaves that it does not include, summed down to its own variables.
#pragma once

#include <cstdint>

namespace pgmjax::plan {

using Word = std::int32_t;

constexpr Word kNone = -1;

enum Part : std::uint8_t { kFactors, kEvidence, kQuery, kParts };

struct Place {
  Word start;
  Word size;
  // kNone where no marginal needs it.
  Word complement;
};

// Followed by a LeafAxis for each free variable, and a Cut for each observed one.
struct Leaf {
  Place place;
  // Where it starts in its part's array.
  Word source;
  // For evidence, the variable.
  Word variable;
  Word axes;
  Word cuts;
};

struct LeafAxis {
  Word size;
  Word stride;
};

struct Cut {
  Word variable;
  Word stride;
};

// Followed by an Axis for each variable of either operand.
struct Product {
  Place left;
  Place right;
  Place out;
  // If a traceback chooses the state of the first axis here, where that variable's noise starts.
  Word choice;
  Word axes;
};

// A stride is zero in a table that lacks the variable.
struct Axis {
  Word variable;
  Word size;
  Word left;
  Word right;
  Word out;
};

// Followed by each variable's number of states, whether an assignment reports it, where each leaf
// and each product is described, and those descriptions. The last product is a scalar.
struct Header {
  Word variables;
  // Where each part starts among the leaves, and then their number.
  Word first_leaf[kParts + 1];
  Word products;
  Word first_maximized;
  Word one;
  Word buffer;
  // The states of all the variables that are eliminated.
  Word noise;
  Word cuts_any;
  // The entries of all the products' variables together, and of the largest; at most 2^31 - 1.
  Word work;
  Word largest;
};

template <class Record>
constexpr Word kWords = sizeof(Record) / sizeof(Word);

template <class Next, class Record>
const Next* after(const Record* records, Word count = 1) {
  return reinterpret_cast<const Next*>(records + count);
}

class Plan {
 public:
  explicit Plan(const Word* words) : words_(words) {}

  const Header* operator->() const { return reinterpret_cast<const Header*>(words_); }
  [[nodiscard]] const Word* sizes() const { return words_ + kWords<Header>; }
  [[nodiscard]] const Word* reported() const { return sizes() + (*this)->variables; }

  [[nodiscard]] const Leaf& leaf(Word number) const {
    return *reinterpret_cast<const Leaf*>(words_ + reported()[(*this)->variables + number]);
  }

  [[nodiscard]] const Product& product(Word number) const {
    const Word before = (*this)->variables + (*this)->first_leaf[kParts];
    return *reinterpret_cast<const Product*>(words_ + reported()[before + number]);
  }

  // Where a part's leaves start in the buffer.
  [[nodiscard]] Word start(int part) const {
    const Word first = (*this)->first_leaf[part];
    return first < (*this)->first_leaf[kParts] ? leaf(first).place.start : (*this)->one;
  }

 private:
  const Word* words_;
};

}  // namespace pgmjax::plan
