//===- Agreement.cpp - Checking that ranks do the same thing --------------===//

#include "Core/Agreement.h"

#include "Support/Error.h"

using namespace dtensor::runtime;

static std::string_view getIntent(std::string_view message) {
  return message.substr(0, message.find('\0'));
}

std::string_view dtensor::runtime::getNote(std::string_view message) {
  return message.substr(message.find('\0') + 1);
}

std::span<const std::string> dtensor::runtime::agree(World &world,
                                                     const std::string &intent,
                                                     std::string_view note) {
  // Static, so that a handshake allocates nothing.
  static thread_local std::string ours;
  ours.assign(intent.c_str()).append(1, '\0').append(note);
  std::span<const std::string> all = world.rendezvous(ours);
  std::string_view first = getIntent(all[0]);
  for (int rank = 1; rank < world.getSize(); ++rank)
    if (std::string_view theirs = getIntent(all[rank]); theirs != first)
      throw Disagreement(concat(world.getPeers().nameOf(0), " ", first,
                                ", but ", world.getPeers().nameOf(rank), " ",
                                theirs));
  return all;
}

void dtensor::runtime::requireSameCollectives(World &world,
                                              const Manifest &manifest) {
  std::string list;
  for (const CollectiveRecord &collective : manifest.collectives) {
    list += concat(collective.site.what, " of ", collective.bytes,
                   " bytes along ", collective.axes);
    if (collective.peerLimit)
      list += concat(" in step ", collective.peerStep,
                     " over peer memory up to ", *collective.peerLimit);
    list += "\n";
  }
  std::span<const std::string> all = agree(world, "starts a program", list);

  for (int rank = 1; rank < world.getSize(); ++rank) {
    if (all[rank] == all[0])
      continue;
    std::istringstream firsts{concat(getNote(all[0]), "missing")},
        others{concat(getNote(all[rank]), "missing")};
    std::string first, other;
    int index = 0;
    while (std::getline(firsts, first) && std::getline(others, other) &&
           first == other)
      ++index;
    throw Disagreement(concat("the ranks have different programs: collective ",
                              index, " is ", first, " on ",
                              world.getPeers().nameOf(0), ", but ", other,
                              " on ", world.getPeers().nameOf(rank)));
  }
}
